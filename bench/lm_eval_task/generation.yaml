task: moesaic_generation
dataset_path: json
dataset_kwargs:
  data_files: {test: bench/lm_eval_task/questions.jsonl}
test_split: test
doc_to_text: "{{question}}"
output_type: generate_until
doc_to_target: "{{choices[answer]}}"
generation_kwargs: {until: [".", ",", "\n", "!", "?"], max_gen_toks: 4, do_sample: false}
filter_list: [{name: trim, filter: [{function: remove_whitespace}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
