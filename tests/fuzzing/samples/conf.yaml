model:
  name: transformer
  framework: pytorch
quantization:
  approach: post_training_static_quant
  calibration:
    sampling_size: 16, 32
  model_wise:
    weight: {granularity: per_tensor, scheme: [sym, asym]}
    activation: {algorithm: kl, scheme: sym}
  op_wise:
    head:
      activation: {dtype: [fp32]}
      weight: {dtype: [fp32]}
evaluation:
  performance:
    warmup: 5
    configs: {cores_per_instance: 1, num_of_instance: 2}
tuning:
  accuracy_criterion:
    relative: 0.05
  exit_policy: {timeout: 0, max_trials: 7}
  random_seed: 9527
