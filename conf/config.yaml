defaults:
  - _self_
  - dataset: zoo
  - model: auto
  - optimizer: adam
  - experiment: null
  - override hydra/sweeper: logitlab
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

dataset:
  path: null
  target: null        # a column name, first or last
  features: null      # use only these columns as features
  drop: null          # exclude these columns
  keep: null          # keep these columns, even if they look like identifiers or leakage
  types: null         # {zip: numeric, paid_at: date}; also categorical, time, list, text, ignored
  categorical: null   # treat these numeric columns as categorical
  text: null          # tokenize these columns; free text is also detected automatically
  missing: null       # sentinel values, such as [-7,-8,-9]; each gets its own term
  id: null            # the column that identifies a row across versions of the table
  weight: null        # the column of sample weights; a weight of 2 equals a repeated row
  positive: null      # of two classes; null: the yes of yes/no, else a rare class, else the last
  header: null        # true or false; null: detected
  encoding: null      # null: UTF-8
  sheet: null         # the sheet, SQLite table or zip member; null: the only one with a table
  decimal: null       # the decimal separator, point or comma; null: detected
  dayfirst: null      # true: 01/02/2024 is February 1; null: detected

model:
  alpha: 0.001        # regularization strength, or auto to tune it
  alphas: null        # with alpha=auto: the regularization path to search
  l1_ratio: 0.0       # elastic net mixing: 0 is ridge, 1 is lasso
  init: zeros         # initial coefficients: zeros, normal or glorot
  class_weight: null  # or balanced
  threshold: 0.5      # or accuracy, balanced_accuracy or f1, to tune it by cross-validation
  miss_cost: null     # cost of a false negative relative to a false positive; sets the threshold

optimizer:
  lr: 0.01            # learning rate
  steps: 3000
  epochs: null        # if set, replaces steps, and logs once per epoch
  batch_size: 1024    # null: full batch
  log_every: 300      # logging interval, in steps

features:
  scale: true         # standardize the numeric features
  basis: linear       # or spline: a spline for each numeric feature (a GAM)
  pairs: 0            # pairwise interactions: auto, a maximum number, or a list such as [[age,sex]]
  codes: false        # true: detect integer-coded categories by cross-validation
  min_level_count: 5  # minimum entities per stored token, sentinel or high-cardinality level
  monotone: null      # monotonic constraints for a binary target, such as {income: down, debt: up}
  log: null           # apply the natural logarithm to these columns
  reference: null     # reference levels, such as {cp: typical}; for the target, the reference class

split:
  test: 0.2           # fraction of rows in the test set
  folds: 5            # cross-validation folds, or 0 for none
  validation: 0.0     # fraction of rows in a single validation set; needs folds=0
  seed: 0
  group: null         # column for a grouped split; null: detected; false: rows are independent
  time: null          # time column for a temporal split, which always validates on later rows

seed: 0               # for the initial coefficients and the batch order, never the split
refit: true           # after the test, refit the best model on all rows, and register that

select:
  metric: val_loss
  rule: best          # or one_se: the simplest model within one standard error of the best
  prefer_linear: false  # true: splines and interactions must win beyond cross-validation noise

registry:
  name: null          # null: the dataset's name, or <file stem>-<target>
  enabled: true
  promote: auto       # auto, always or never

tracking:
  experiment: ${env_or:MLFLOW_EXPERIMENT_NAME,logitlab}

sweep:
  trials: null        # sample this many quasi-random points; required with interval()
  seed: 0             # for those points
  skip: null          # combinations to exclude: [[a=1, b=2], ...]
  workers: null       # concurrent trials on this machine; null: chosen by table size
  cluster: null       # tcp://HOST:8786 runs the trials on Dask

report: true          # write report.html for the best model
show_rows: false      # print the predicted and the true class of every row

hydra:
  # MLflow tracks the runs, so Hydra creates no output directories.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: .
    subdir: .
  help:
    template: |
      Train a softmax or logistic model, track it in MLflow and register it.

        logitlab train [FILE] [-m] [KEY=VALUE ...]

        logitlab train experiment=zoo
        logitlab train churn.csv dataset.target=Churn
        logitlab train -m dataset=iris optimizer.lr=0.001,0.01,0.1

      Choose an option with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Change a setting with KEY=VALUE:

      $CONFIG
      --cfg job prints the config, and --hydra-help lists Hydra's own flags.
