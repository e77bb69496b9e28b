"""The two promises to users: their programs keep working, and their files keep opening.

These tests use only what docs/api.md calls public, and all but the upgrade's also pass on Moesaic 0.1.0 (commit
5466385). If one fails, mend the product. Never write the files in `v0_1_0/` again; a later release gets its own folder.

| in `v0_1_0/` | came from |
|---|---|
| int4/, int8/ | `moesaic convert`, on tiny random checkpoints |
| answers.json | what those two answered |
| cache/ | an expert worker that served int4/ from tiers, and was asked only about token 40 |
| serve.yaml, every_key.yaml | `moesaic plan --output` |
| batch_out.jsonl | `moesaic batch`, on batch_in.jsonl without its last line |
| plan.json, status.json | `--json` |
| metrics.json, protos/ | the families in `/metrics`, and the descriptors of the generated modules |
| keys.yaml, hardware.yaml, batch_in.jsonl | written as a user would, and read by that release |
"""
