task: moesaic_perplexity
dataset_path: json
dataset_kwargs:
  data_files: {test: bench/lm_eval_task/questions.jsonl}
test_split: test
doc_to_text: "{{question}}"
output_type: loglikelihood
doc_to_target: " {{choices[answer]}}"
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
