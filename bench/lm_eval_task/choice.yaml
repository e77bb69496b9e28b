# The questions are model-written and model-labelled. They compare two back ends, and say nothing of a model.
task: moesaic_choice
dataset_path: json
dataset_kwargs:
  data_files: {test: bench/lm_eval_task/questions.jsonl}
test_split: test
doc_to_text: "{{question}}"
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
