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

sweeper:
  entry: train.ddd:main
  prepare: train.data:prepare
  grid:
    model.width: [1, 2, 4, 8, 16, 32, 64]
    label_noise: [0, 0.1, 0.2]
  metric: {name: test_error, goal: minimize}
  identity: {version: 1, ignore: [data.root, fast_path], extend: epochs}
  resources: {gpus: 1, per_gpu: auto, bf16: true}
  tflop: ${mul:0.0435,${model.width},${model.width},${epochs}}
  min_seconds: ${mul:0.46,${epochs}}   # the floor: small kernels, which no GPU runs much faster
  min_seconds_busy: true               # they keep the GPU busy, so runs that take turns on it gain nothing
  rehearsal:           # the same effect on a laptop
    - data=digits
    - model=mlp
    - model.width=1,2,3,4,6,8,12,16,24,32,64,128,256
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
