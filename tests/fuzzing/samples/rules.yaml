version: 1
recipe: {name: fp8_delayed_scaling, margin: 1}

watch:
  enabled: true
  layers:
    layer_name_regex_pattern: "layers.[0-3]"
  transformer_engine:
    LogTensorStats:
      enabled: true
      tensors_struct:
        - tensor: weight
          stats: [max, l2_norm, {max_blockwise_dynamic_range: {block_size: 32, dims: 1}}]
          start_end_list: [[0, 20], [80, -1]]
    LogFp8TensorStats: {enabled: true, stats: [underflows%], tensors: [gradient], freq: 10}

cast:
  enabled: true
  layers:
    layer_types: [fc1, qkv]
  transformer_engine:
    FakeQuant: {enabled: true, gemms: [fprop], tensors: [weight], quant_format: FP8E4M3}
    DisableQuantizationGEMM: {enabled: true, gemms: [dgrad, wgrad]}

up:
  enabled: true
  layers:
    paths: [head]
  SetPrecision: {enabled: true, precision: int8, mode: static, activation_range: [-3, 3.5]}
