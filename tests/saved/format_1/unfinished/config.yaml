# Settings of this project. Edit them before `mpv train`; after it, train again with --restart.

# Version of the project's files.
format: 1
# The preset that these values came from; editing it changes nothing.
preset: "fast"
# Seeds the weights and every random draw.
seed: 0

data:
  # Channels of every image.
  channels: 1
  # Label value of unlabelled voxels: left out of the loss and the scores, never predicted.
  ignore_label: null
  # Where the axes of scans with no orientation in their header point, such as RAS or PIL.
  orientation: null
  # Label values and their names. A value that is not listed counts as background.
  classes:
    5: "class 5"
    300: "class 300"

network:
  # A built-in core, or your own as module:function.
  core: "unet"
  # Filters at the top level; each level down doubles them.
  width: 8.0
  # No level gets more filters than this.
  max_width: 16
  # Resolutions in the U.
  levels: 2
  # Stride of a first convolution; the head restores the resolution.
  stem: 1
  # One normalisation a block, no dropout, and cheaper enlarging: faster.
  lean: true
  # Chains: how often each U halves the resolution, such as [4, 3, 2].
  depths: []
  # Chains: dense blocks at the bottom of a BCDU-Net.
  dense_blocks: 1
  # Chains: side of a BCDU-Net's transposed convolutions.
  up_kernel: 2
  # Chains: each ConvLSTM has a twin that runs the other way.
  bidirectional: false
  # Chains: each level of a U is linked to the same level of the next.
  lateral: false
  # With one class, BCDU-Net's head: two ReLUs, then one sigmoid.
  sigmoid_head: false

planes:
  # Plane normals (right, anterior, superior), in order of use.
  views:
    - [1.0, 0.0, 0.0]
    - [0.0, 1.0, 0.0]
  # Distance between a plane's pixels.
  pixel_mm: 1.13155
  # Distance between planes.
  step_mm: 1.19678
  # Neighbouring planes on each side that the network also sees.
  context: 1
  # Side of a training slice, in pixels.
  crop: 16
  # The first view is the scan's own slices: for thick slices.
  stored_slices: false
  # Views turn with a scan's grid where it is tilted by no more than this.
  align_degrees: 20
  # Interpolate labels and predictions linearly, not by nearest point.
  linear: true
  # Scaled intensities beyond this grow logarithmically, which tames outliers.
  compress_above: 4
  # The scans are 2D: each is one plane, and has one view.
  pictures: false
  # Pictures: grey, CLAHE and gamma, in place of the robust scaling.
  clahe: false
  # Pictures: predict this many turned or flipped copies, and average.
  passes: 1
  # Pictures: predict crops this far apart, and average them; null: all at once.
  patch_stride: null

augmentation:
  # Share of slices that are tilted, spun, zoomed or mirrored.
  posed: 0.5
  # Standard deviation of a plane's tilt.
  tilt_degrees: 10
  # Standard deviation of its turn about the normal.
  spin_degrees: 10
  # Largest change of scale along each axis, as a logarithm.
  zoom: 0.1
  # Swap left and right; planned off where a class keeps to one side.
  mirror: true
  # Turn and flip slices at random: for structures with no upright.
  quarter_turns: false
  # Standard deviation of random gain and offset.
  intensity: 0.15
  # Share of slices that are deformed.
  elastic_probability: 0.3333333333333333
  # Range of the deformation's strength.
  elastic_alpha: [0, 100]
  # Range of its smoothness, in pixels.
  elastic_sigma: [8, 16]
  # Weight of a deformed slice in the loss.
  elastic_weight: 1

training:
  # Budget where `mpv train` names none; null: until it stalls.
  minutes: 10
  # Slices in a step; lowered by 2 until they fit in memory.
  batch_size: 16
  # On a GPU, the widths and the batch are this many times larger.
  gpu_scale: 2
  # muon or adam.
  optimizer: "muon"
  # The highest rate.
  learning_rate: 0.02
  # Decoupled weight decay.
  weight_decay: 0.03
  # Weight of the Dice loss, beside cross-entropy.
  dice_weight: 1
  # crops: around chosen voxels. slices: through the centre, redrawn to show foreground. patches: anywhere in a picture, drawn once.
  placement: "crops"
  # patches: the first and last row to draw from.
  patch_rows: null
  # Share of a batch that is forced to show foreground.
  foreground: 0.8
  # linear: decay over the budget. plateau: decay and stop on stalls, keep the best weights.
  schedule: "linear"
  # Training slices in an epoch, a row of history.csv.
  epoch_slices: 2400
  # Validation slices scored after each epoch.
  validation_slices: 48
  # plateau: the validation score.
  monitor: "dice"
  # plateau: lower the rate after this many without improvement.
  plateau_epochs: 2
  # plateau: by this factor.
  plateau_factor: 0.9
  # plateau: stop after this many epochs without improvement.
  patience: 15
  # plateau: stop after this many epochs.
  max_epochs: 500
  # Share of the budget, after the fusion is fitted, that adds validation scans.
  last_phase: 0.15

search:
  # Voxel size of a coarse pass that says where to look, and for what; null: none.
  block_mm: null
  # Share of the budget that trains the coarse pass.
  budget: 0.15
