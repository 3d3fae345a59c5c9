"""Model selection and ensembling within a time budget.

The record is split at 55%, 70% and 85% of its steps, or only at 70% above 2^24 values. Discrete choices, such as an
autoregression's order, are made once, before the last split.

- `linear` is tested without the climatology and with twice the history, if that is at most a twelfth of the record.
  These changes are kept if they reduce the error on every fold, by 3% and 1% respectively. If few forecasts rejected
  the climatology, `linear-climatology` keeps a third of the weight when they span three horizons, decreasing to none at
  about thirty.
- A non-neural candidate runs if its expected cost fits the remaining time. It is dropped if at every lead it is 25%
  behind the best after one fold, or 12% after two. `climatology` and `persistence` must be the best at some lead on
  every fold. A failed candidate is reported and skipped.
- Networks correct `linear`. They train up to the last split and are scored after it.
- The weights minimize the squared error over resamples of the folds, with recent folds weighted more and nearby leads
  pooled. Because a few folds can mislead, a penalty shrinks them toward each candidate's `prior_weight`. The networks
  are then weighted against that ensemble, with shrinkage toward a total of 30%.
- The ensemble's out-of-fold errors calibrate it.
"""
