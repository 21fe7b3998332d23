# Deep double descent (Nakkiran et al., 2019): test error against the width of a ResNet18 on CIFAR-10.
defaults:
  - model: resnet18k   # or cnn, mlp. Each brings its optimizer
  - data: cifar10      # or cifar100, fashion_mnist, digits
  - _self_

epochs: 4000
label_noise: 0.0       # the chance that a training label is replaced by a wrong one
seed: 0
batch_size: 128
accumulate: 1          # split each batch into this many passes, to save memory
precision: bf16        # or fp16, fp32
eval_every: 10         # epochs between rows of metrics. The first nine and the last always get one
fast_path: auto        # or plain, graph, compile

size:                  # only for estimates: one epoch, by the data's and the model's name. A new one needs a row
  data:                # as multiples of CIFAR's. `values` counts each channel of a pixel
    cifar10: {images: 1, pixels: 1, values: 1}
    cifar100: {images: 1, pixels: 1, values: 1}
    fashion_mnist: {images: 1.2, pixels: 0.919, values: 0.306}
    digits: {images: 0.02, pixels: 0.00125, values: 0.000417}
  model:               # on CIFAR: tflop at width 1, its power of the width, and the floor in batches of 128
    resnet18k: {tflop: 0.0435, power: 2, grows_with: pixels, seconds: 0.46}
    # The next two floors are the ResNet's, scaled by their numbers of layers.
    cnn: {tflop: 0.0177, power: 2, grows_with: pixels, seconds: 0.14}
    mlp: {tflop: 0.00065, power: 1, grows_with: values, seconds: 0.04}

sweeper:
  entry: train.ddd:main
  prepare: train.data:prepare
  grid:
    model.width: [1, 2, 4, 8, 16, 32, 64]
    label_noise: [0, 0.1, 0.2]
  stack: [seed, label_noise]   # runs of one width may share a process
  metric: {name: test_error, goal: minimize}
  identity: {version: 1, ignore: [data.root, fast_path, size], extend: epochs}
  resources: {gpus: 1, per_gpu: auto, bf16: true}
  tflop: >-
    ${mul:${size.model.${model.name}.tflop}, ${pow:${model.width},${size.model.${model.name}.power}},
    ${size.data.${data.name}.${size.model.${model.name}.grows_with}}, ${epochs}}
  min_seconds: >-      # the floor: small kernels, which no GPU runs much faster
    ${mul:${size.model.${model.name}.seconds}, ${size.data.${data.name}.images},
    ${div:128,${batch_size}}, ${accumulate}, ${epochs}}
  min_seconds_busy: true   # they keep the GPU busy, so runs that take turns on it gain nothing
  rehearsal:           # the same effect on a laptop
    - data=digits
    - model=mlp
    - model.width=256,128,64,32,24,16,12,8,6,4,3,2,1   # the longest first, so that all cores end together
    - seed=0,1,2
    - epochs=1000
    - batch_size=1000
    - optimizer.lr=0.01
    - precision=fp32
    - eval_every=25
  wandb: {project: ddd, mode: auto}
  cloud:
    budget_usd: 13
    task: tasks/gpu.yaml
