# ZeRO-3 partitions the weights as they load, so launch with extend_then_launch.sh.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
mixed_precision: bf16
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  gradient_accumulation_steps: 1
