"""Testing whether a learner follows Bayes' rule, and whether its prior suits the task.

A call passes these modules in order:

1. `bayes` reads the arguments, and `subject` makes a `Subject` of the learner: a run, a function
   (`learners`) or a language model (`language`). Each gives `forecasts`.
2. `diagnosis` runs the stages. `symmetry` finds which `orders` are equivalent, and `trial` draws
   the prompts.
3. `measures` and `martingale` measure the prediction for each query. `joint` reads whole prompts,
   with `calibration` and `priors`.
4. `claims` and `verdicts` judge that by `tolerance`, and `headline` puts it in words.
5. `page` writes the `records` and the `figures`. For a sweep, `sweep` first makes the table.
"""
