INSERT OR REPLACE INTO runs ("run_uuid", "name", "source_type", "source_name", "entry_point_name", "user_id", "status", "start_time", "end_time", "source_version", "lifecycle_stage", "artifact_uri", "experiment_id", "deleted_time") VALUES
('2a73585acab6412db65ec158cd74e719','t optimizer=newton','UNKNOWN','','','user','FINISHED',1799413280552,1799413284507,'','active','/project/mlruns/files-c4053829/2a73585acab6412db65ec158cd74e719/artifacts',1,NULL);
INSERT OR REPLACE INTO latest_metrics ("key", "value", "timestamp", "step", "is_nan", "run_uuid") VALUES
('val_loss',0.5615201241881852,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_accuracy',0.70416666666666672,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('loss',0.49919568929796293,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('accuracy',0.74583333333333335,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_balanced_accuracy',0.70408588701271624,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_precision',0.69491525423728817,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_recall',0.70085470085470081,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_f1',0.70403821102909248,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_roc_auc',0.78305885622958793,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('val_average_precision',0.7843084130981689,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('alpha',0.001,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('nonzero',17.0,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('lead',0.13143179219484738,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('lead_z',3.684179924629075,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('pairs',0.0,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('converged',1.0,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('kkt',1.1019670419221139e-12,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('fit_seconds',0.11547380800038809,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('threshold',0.5,1799413283764,5,0,'2a73585acab6412db65ec158cd74e719'),
('refit_loss',0.52820884715708771,1799413283873,4,0,'2a73585acab6412db65ec158cd74e719'),
('refit_accuracy',0.71666666666666667,1799413283873,4,0,'2a73585acab6412db65ec158cd74e719'),
('test_loss',0.67696915349683617,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_accuracy',0.6333333333333333,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_balanced_accuracy',0.63181312569521686,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_precision',0.62962962962962965,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_recall',0.58620689655172409,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_f1',0.6316964285714286,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_roc_auc',0.68409343715239157,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719'),
('test_average_precision',0.73775967903675666,1799413284374,5,0,'2a73585acab6412db65ec158cd74e719');
INSERT OR REPLACE INTO metrics ("key", "value", "timestamp", "run_uuid", "step", "is_nan") VALUES
('val_loss',0.69295191638303255,1799413283741,'2a73585acab6412db65ec158cd74e719',0,0),
('val_accuracy',0.5125,1799413283741,'2a73585acab6412db65ec158cd74e719',0,0),
('loss',0.69283464799972139,1799413283741,'2a73585acab6412db65ec158cd74e719',0,0),
('accuracy',0.5125,1799413283741,'2a73585acab6412db65ec158cd74e719',0,0),
('val_loss',0.55530267955487644,1799413283746,'2a73585acab6412db65ec158cd74e719',1,0),
('val_accuracy',0.7125,1799413283746,'2a73585acab6412db65ec158cd74e719',1,0),
('loss',0.51382077776642943,1799413283746,'2a73585acab6412db65ec158cd74e719',1,0),
('accuracy',0.73333333333333328,1799413283746,'2a73585acab6412db65ec158cd74e719',1,0),
('val_loss',0.5576563668911716,1799413283750,'2a73585acab6412db65ec158cd74e719',2,0),
('val_accuracy',0.70416666666666672,1799413283750,'2a73585acab6412db65ec158cd74e719',2,0),
('loss',0.50010220511432335,1799413283750,'2a73585acab6412db65ec158cd74e719',2,0),
('accuracy',0.7416666666666667,1799413283750,'2a73585acab6412db65ec158cd74e719',2,0),
('val_loss',0.56129183943779515,1799413283755,'2a73585acab6412db65ec158cd74e719',3,0),
('val_accuracy',0.70416666666666672,1799413283755,'2a73585acab6412db65ec158cd74e719',3,0),
('loss',0.49921802266243687,1799413283755,'2a73585acab6412db65ec158cd74e719',3,0),
('accuracy',0.74583333333333335,1799413283755,'2a73585acab6412db65ec158cd74e719',3,0),
('val_loss',0.56151941280889828,1799413283760,'2a73585acab6412db65ec158cd74e719',4,0),
('val_accuracy',0.70416666666666672,1799413283760,'2a73585acab6412db65ec158cd74e719',4,0),
('loss',0.49919572637141196,1799413283760,'2a73585acab6412db65ec158cd74e719',4,0),
('accuracy',0.74583333333333335,1799413283760,'2a73585acab6412db65ec158cd74e719',4,0),
('val_loss',0.5615201241881852,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_accuracy',0.70416666666666672,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_balanced_accuracy',0.70408588701271624,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_precision',0.69491525423728817,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_recall',0.70085470085470081,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_f1',0.70403821102909248,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_roc_auc',0.78305885622958793,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('val_average_precision',0.7843084130981689,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('loss',0.49919568929796293,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('accuracy',0.74583333333333335,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('alpha',0.001,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('nonzero',17.0,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('lead',0.13143179219484738,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('lead_z',3.684179924629075,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('pairs',0.0,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('converged',1.0,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('kkt',1.1019670419221139e-12,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('fit_seconds',0.11547380800038809,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('threshold',0.5,1799413283764,'2a73585acab6412db65ec158cd74e719',5,0),
('refit_loss',0.69279158285248133,1799413283873,'2a73585acab6412db65ec158cd74e719',0,0),
('refit_accuracy',0.51333333333333331,1799413283873,'2a73585acab6412db65ec158cd74e719',0,0),
('refit_loss',0.537552054070078,1799413283873,'2a73585acab6412db65ec158cd74e719',1,0),
('refit_accuracy',0.72,1799413283873,'2a73585acab6412db65ec158cd74e719',1,0),
('refit_loss',0.52858298053496311,1799413283873,'2a73585acab6412db65ec158cd74e719',2,0),
('refit_accuracy',0.71666666666666667,1799413283873,'2a73585acab6412db65ec158cd74e719',2,0),
('refit_loss',0.52821402062403633,1799413283873,'2a73585acab6412db65ec158cd74e719',3,0),
('refit_accuracy',0.71666666666666667,1799413283873,'2a73585acab6412db65ec158cd74e719',3,0),
('refit_loss',0.52820884715708771,1799413283873,'2a73585acab6412db65ec158cd74e719',4,0),
('refit_accuracy',0.71666666666666667,1799413283873,'2a73585acab6412db65ec158cd74e719',4,0),
('test_loss',0.67696915349683617,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_accuracy',0.6333333333333333,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_balanced_accuracy',0.63181312569521686,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_precision',0.62962962962962965,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_recall',0.58620689655172409,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_f1',0.6316964285714286,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_roc_auc',0.68409343715239157,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0),
('test_average_precision',0.73775967903675666,1799413284374,'2a73585acab6412db65ec158cd74e719',5,0);
INSERT OR REPLACE INTO inputs ("input_uuid", "source_type", "source_id", "destination_type", "destination_id", "step") VALUES
('c4af8c5588c8452d9a7ec46cba7a0f20','DATASET','6cef7309fa1b4491bbbb2d1d0f19dd5f','RUN','2a73585acab6412db65ec158cd74e719',0),
('31ccd91edf1741e8950ac4c05a12bcec','RUN_OUTPUT','2a73585acab6412db65ec158cd74e719','MODEL_OUTPUT','m-69236521c87442b09dab1f6f6527c729',5);
INSERT OR REPLACE INTO input_tags ("input_uuid", "name", "value") VALUES
('c4af8c5588c8452d9a7ec46cba7a0f20','mlflow.data.context','training');
INSERT OR REPLACE INTO params ("key", "value", "run_uuid") VALUES
('select.metric','val_loss','2a73585acab6412db65ec158cd74e719'),
('features.min_level_count','5','2a73585acab6412db65ec158cd74e719'),
('features.basis','linear','2a73585acab6412db65ec158cd74e719'),
('registry.promote','auto','2a73585acab6412db65ec158cd74e719'),
('dataset.path','t.csv','2a73585acab6412db65ec158cd74e719'),
('split.validation','0.0','2a73585acab6412db65ec158cd74e719'),
('model.alpha','0.001','2a73585acab6412db65ec158cd74e719'),
('refit','True','2a73585acab6412db65ec158cd74e719'),
('select.prefer_linear','False','2a73585acab6412db65ec158cd74e719'),
('features.pairs','0','2a73585acab6412db65ec158cd74e719'),
('dataset','file','2a73585acab6412db65ec158cd74e719'),
('split.seed','0','2a73585acab6412db65ec158cd74e719'),
('model.threshold','0.5','2a73585acab6412db65ec158cd74e719'),
('tracking.experiment','logitlab','2a73585acab6412db65ec158cd74e719'),
('select.rule','best','2a73585acab6412db65ec158cd74e719'),
('split.folds','5','2a73585acab6412db65ec158cd74e719'),
('dataset.target','y','2a73585acab6412db65ec158cd74e719'),
('registry.name','plain','2a73585acab6412db65ec158cd74e719'),
('features.scale','True','2a73585acab6412db65ec158cd74e719'),
('optimizer','newton','2a73585acab6412db65ec158cd74e719'),
('registry.enabled','True','2a73585acab6412db65ec158cd74e719'),
('split.test','0.2','2a73585acab6412db65ec158cd74e719'),
('model','auto','2a73585acab6412db65ec158cd74e719'),
('features.codes','False','2a73585acab6412db65ec158cd74e719'),
('model.l1_ratio','0.0','2a73585acab6412db65ec158cd74e719');
INSERT OR REPLACE INTO tags ("key", "value", "run_uuid") VALUES
('mlflow.user','user','2a73585acab6412db65ec158cd74e719'),
('logitlab.version','0.2.0','2a73585acab6412db65ec158cd74e719'),
('mlflow.source.name','logitlab','2a73585acab6412db65ec158cd74e719'),
('mlflow.source.type','LOCAL','2a73585acab6412db65ec158cd74e719'),
('mlflow.runName','t optimizer=newton','2a73585acab6412db65ec158cd74e719'),
('logitlab.positive','yes','2a73585acab6412db65ec158cd74e719'),
('mlflow.note.content','Logistic regression with a ridge penalty of 0.001. It predicts yes above a probability of 0.5.

On the test rows: loss 0.6770, accuracy 0.6333, roc&#95;auc (yes) 0.6841, recall (yes) 0.5862.

The scores are those of the fit on 240 rows, which never saw the test rows. The saved model and its coefficients were then refitted on 300 rows.

t.csv: 300 rows. Columns: 2 categorical, 1 date, 2 numeric. Target y: no (154), yes (146); the positive class is yes.

Rows: 240 to train on, validated in 5 folds; 60 to test on.','2a73585acab6412db65ec158cd74e719'),
('logitlab.winner','true','2a73585acab6412db65ec158cd74e719');
INSERT OR REPLACE INTO datasets ("dataset_uuid", "experiment_id", "name", "digest", "dataset_source_type", "dataset_source", "dataset_schema", "dataset_profile") VALUES
('6cef7309fa1b4491bbbb2d1d0f19dd5f',1,'t.csv','852a4ba9919d07a9','local','{"uri": "t.csv"}',NULL,'{"num_rows": 300, "num_elements": 1800}');
INSERT OR REPLACE INTO logged_models ("model_id", "experiment_id", "name", "artifact_location", "creation_timestamp_ms", "last_updated_timestamp_ms", "status", "lifecycle_stage", "model_type", "source_run_id", "status_message") VALUES
('m-69236521c87442b09dab1f6f6527c729',1,'plain','/project/mlruns/files-c4053829/models/m-69236521c87442b09dab1f6f6527c729/artifacts',1799413283900,1799413284371,2,'active',NULL,'2a73585acab6412db65ec158cd74e719',NULL);
INSERT OR REPLACE INTO logged_model_metrics ("model_id", "metric_name", "metric_timestamp_ms", "metric_step", "metric_value", "experiment_id", "run_id", "dataset_uuid", "dataset_name", "dataset_digest") VALUES
('m-69236521c87442b09dab1f6f6527c729','test_loss',1799413284374,5,0.67696915349683617,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_accuracy',1799413284374,5,0.6333333333333333,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_balanced_accuracy',1799413284374,5,0.63181312569521686,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_precision',1799413284374,5,0.62962962962962965,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_recall',1799413284374,5,0.58620689655172409,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_f1',1799413284374,5,0.6316964285714286,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_roc_auc',1799413284374,5,0.68409343715239157,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL),
('m-69236521c87442b09dab1f6f6527c729','test_average_precision',1799413284374,5,0.73775967903675666,1,'2a73585acab6412db65ec158cd74e719',NULL,NULL,NULL);
INSERT OR REPLACE INTO logged_model_params ("model_id", "experiment_id", "param_key", "param_value") VALUES
('m-69236521c87442b09dab1f6f6527c729',1,'select.metric','val_loss'),
('m-69236521c87442b09dab1f6f6527c729',1,'features.min_level_count','5'),
('m-69236521c87442b09dab1f6f6527c729',1,'features.basis','linear'),
('m-69236521c87442b09dab1f6f6527c729',1,'registry.promote','auto'),
('m-69236521c87442b09dab1f6f6527c729',1,'dataset.path','t.csv'),
('m-69236521c87442b09dab1f6f6527c729',1,'split.validation','0.0'),
('m-69236521c87442b09dab1f6f6527c729',1,'model.alpha','0.001'),
('m-69236521c87442b09dab1f6f6527c729',1,'refit','True'),
('m-69236521c87442b09dab1f6f6527c729',1,'select.prefer_linear','False'),
('m-69236521c87442b09dab1f6f6527c729',1,'features.pairs','0'),
('m-69236521c87442b09dab1f6f6527c729',1,'dataset','file'),
('m-69236521c87442b09dab1f6f6527c729',1,'split.seed','0'),
('m-69236521c87442b09dab1f6f6527c729',1,'model.threshold','0.5'),
('m-69236521c87442b09dab1f6f6527c729',1,'tracking.experiment','logitlab'),
('m-69236521c87442b09dab1f6f6527c729',1,'select.rule','best'),
('m-69236521c87442b09dab1f6f6527c729',1,'split.folds','5'),
('m-69236521c87442b09dab1f6f6527c729',1,'dataset.target','y'),
('m-69236521c87442b09dab1f6f6527c729',1,'registry.name','plain'),
('m-69236521c87442b09dab1f6f6527c729',1,'features.scale','True'),
('m-69236521c87442b09dab1f6f6527c729',1,'optimizer','newton'),
('m-69236521c87442b09dab1f6f6527c729',1,'registry.enabled','True'),
('m-69236521c87442b09dab1f6f6527c729',1,'split.test','0.2'),
('m-69236521c87442b09dab1f6f6527c729',1,'model','auto'),
('m-69236521c87442b09dab1f6f6527c729',1,'features.codes','False'),
('m-69236521c87442b09dab1f6f6527c729',1,'model.l1_ratio','0.0');
INSERT OR REPLACE INTO logged_model_tags ("model_id", "experiment_id", "tag_key", "tag_value") VALUES
('m-69236521c87442b09dab1f6f6527c729',1,'mlflow.modelVersions','[{"name": "plain", "version": 1}]');
INSERT OR REPLACE INTO experiments ("experiment_id", "name", "artifact_location", "lifecycle_stage", "creation_time", "last_update_time", "workspace") VALUES
(0,'Default','/project/mlruns/0','active',1799413280509,1799413280509,'default'),
(1,'logitlab','/project/mlruns/files-c4053829','active',1799413280524,1799413280524,'default');
INSERT OR REPLACE INTO registered_models ("name", "creation_time", "last_updated_time", "description", "workspace") VALUES
('plain',1799413284405,1799413284420,'Predicts y: no, yes.','default');
INSERT OR REPLACE INTO model_versions ("name", "version", "creation_time", "last_updated_time", "description", "user_id", "current_stage", "source", "run_id", "status", "status_message", "run_link", "storage_location", "workspace") VALUES
('plain',1,1799413284420,1799413284420,'Logistic regression with a ridge penalty of 0.001. It predicts yes above a probability of 0.5.

On the test rows: loss 0.6770, accuracy 0.6333, roc&#95;auc (yes) 0.6841, recall (yes) 0.5862.

The scores are those of the fit on 240 rows, which never saw the test rows. The saved model and its coefficients were then refitted on 300 rows.

t.csv: 300 rows. Columns: 2 categorical, 1 date, 2 numeric. Target y: no (154), yes (146); the positive class is yes.

Rows: 240 to train on, validated in 5 folds; 60 to test on.',NULL,'None','models:/m-69236521c87442b09dab1f6f6527c729','2a73585acab6412db65ec158cd74e719','READY',NULL,NULL,'/project/mlruns/files-c4053829/models/m-69236521c87442b09dab1f6f6527c729/artifacts','default');
INSERT OR REPLACE INTO model_version_tags ("key", "value", "name", "version", "workspace") VALUES
('val_loss','0.56152','plain',1,'default'),
('val_accuracy','0.704167','plain',1,'default'),
('val_roc_auc','0.783059','plain',1,'default'),
('loss','0.499196','plain',1,'default'),
('accuracy','0.745833','plain',1,'default'),
('threshold','0.5','plain',1,'default'),
('test_loss','0.676969','plain',1,'default'),
('test_accuracy','0.633333','plain',1,'default'),
('test_roc_auc','0.684093','plain',1,'default'),
('table','t.csv','plain',1,'default'),
('rows','300','plain',1,'default'),
('positive','yes','plain',1,'default'),
('logitlab.promoted','automatically','plain',1,'default');
INSERT OR REPLACE INTO registered_model_aliases ("alias", "version", "name", "workspace") VALUES
('champion',1,'plain','default');
INSERT OR REPLACE INTO experiment_tags ("key", "value", "experiment_id") VALUES
('mlflow.experimentKind','custom_model_development',1);
