"""Print tea-tasting's analysis of a table of users, with and without the earlier measure."""

import json
import sys

import pyarrow.parquet as pq
import tea_tasting as tt

metrics = {"plain": tt.Mean("choices"), "adjusted": tt.Mean("choices", "earlier")}
result = tt.Experiment(metrics, variant="arm").analyze(pq.read_table(sys.argv[1]), control="control")
names = ["control", "treatment", "rel_effect_size", "rel_effect_size_ci_lower", "rel_effect_size_ci_upper"]
print(json.dumps({metric: [getattr(result[metric], name) for name in names] for metric in metrics}))
