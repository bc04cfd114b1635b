# The GEMMs that suffer most from this recipe stay in high precision.
version: 1
recipe: "fp8"

keep_fprop:
  enabled: true
  layers:
    exact_layer_names:
      - "0"
  transformer_engine:
    DisableQuantizationGEMM:
      enabled: true
      gemms: [fprop]

keep_dgrad:
  enabled: true
  layers:
    exact_layer_names:
      - "0"
  transformer_engine:
    DisableQuantizationGEMM:
      enabled: true
      gemms: [dgrad]

keep_wgrad:
  enabled: true
  layers:
    exact_layer_names:
      - "0"
  transformer_engine:
    DisableQuantizationGEMM:
      enabled: true
      gemms: [wgrad]
