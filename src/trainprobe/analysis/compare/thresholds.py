"""Every threshold of the comparison, each with what it means.

An error is relative unless its line says otherwise. A pair that ends in `_UNITS` is a floor and a number of roundings,
of which the larger counts. After changing a value, run what docs/development.md lists.
"""

# Every kind of comparison.
DEFAULT_TOLERANCE = 5e-7  # a few roundings of float32
GROSS = 0.2  # a relative error past this is another value, not a perturbed one
ENOUGH_COMPARED = 0.9  # the share of the model that a `match` must cover
ALIKE = 0.05  # far above any rounding, and far below the distance between two random draws
COARSE = 1e-3  # past this relative error, what many layers put out says little about any one of them
SAME_CONSTANT = 2e-7  # a constant written with float32's digits is the same constant
MOST_ESCAPED = 0.02  # the largest relative error that a number taken out of a tensor may excuse
ESCAPE_GAIN = 4  # how much the script may enlarge that error before the number comes back
SURE_MASK = 1e4  # a value this large is the fill value of a mask
FLOAT16_MASK = 6e4  # at or past float16's limit, a fill value means "never", whatever its size
FLOAT32_MASK = 1e37  # near float32's limit, where it stands for infinity
FEW_SAMPLES = 8  # fewer numbers than this agree, or are in proportion, by chance
FACTOR_REST = 0.25  # of the difference, what a constant factor may leave unexplained
FACTOR_REST_OF_FEW = 1e-3  # the same, with few samples
WRONG_ELEMENT = 0.1  # an element counts as wrong if its error is this share of the largest

# How much is listed or kept. These change no verdict.
LISTED_ORIGINS = 10  # later ones are mostly consequences
LISTED_CALLS = 6  # of a region, in one message
LISTED_RANKS = 16  # enough to show a pattern
SPREAD_POINTS = 5  # modules that show how an error grew
KEPT_FINDINGS = 200  # distinct origins or remarks, so that memory does not grow with the job

# The distance between fingerprints.
SUM_ROUNDING = 0.2 * 2.0**-24  # of a running float32 sum, for each root of its length
OTHER_SUMS = 2.0  # times that rounding: how far an accelerator's sketch of a tensor is from the CPU's
SAME_BITS = 1e-3  # sketches that are further apart show that two digests of bits are equal by chance
NORM_ROUNDING = 2.0**-24 / 1000  # of a float32 norm, for each element
MASK_MOVED = 1e-3  # the pattern of masked elements has changed by more than its rounding
OTHER_BIT = 0.1  # far above the rounding of a sketch of bits, and far below one of them
DOUBT_OF_NOISE = 1.1  # 64 independent samples give a distance to within this factor
DOUBT_OF_LOW_RANK = 1.5  # with more doubt than this, the error lies in few rows, or all rows share it
RANK_OF_NOISE = 2.8  # a difference of this effective rank or more is noise

# Pairing calls, modules and weights.
ALIGNED_AT_ONCE = 160  # the largest stretch of calls that is searched exhaustively
NEARBY_CALLS = 64  # how far a search for a counterpart or a cause looks
VARIED_WEIGHT = 1.001  # its largest element over its root mean square; ones and zeros stay below
SAME_RESULT = 1e-4  # two modules whose results are this close end at the same place
FAR_CLOSER = 30  # otherwise, a tensor that is this many times closer shows that they do not
CHECKPOINT_SAMPLES = 256  # elements by which a renamed tensor is recognised
TIED_CANDIDATES = 10  # a tied weight's twin is among the first or the last few of its shape

# The error model. The coefficients of one family's rules stand beside those rules.
EVEN_CREST = 8.0  # no element of a bell-shaped tensor is this many times its root mean square
OUTLIER = 4.0  # an element that is this many times the root mean square
FEW_ELEMENTS = 0.25  # the largest element's share of the norm, past which that says little about the others
SLACK_PER_CALL = 1.01  # an estimate that rests on another is less sure
SHORT_MODULE = 24  # calls; a norm or an activation has fewer
WITHIN_A_MODULE = 1.2  # the relative error inside such a module, over that at its ends
BOUNDLESS = 1e100  # bounds multiply along a region, and must not overflow
UNLIKELY_CROSSING = 0.003  # so few crossings of a kink are expected that there are none
CANCELLATION = 3.0  # a result this much smaller than its terms is routine; beyond, the terms may be correlated
FINE_ROUNDING = 1e-5  # above the rounding of float32, and below that of every narrower type
UNKNOWN_SLACK = 1.5  # for an operator without a rule, on top of what its tensors add
ILL_CONDITIONED_SLACK = 300.0  # for one that can amplify an error without limit
RUN_WIDE_SHARE = 0.8  # of the weight matrices; if they work in a narrow dtype, the run does
SMALLEST_FILL = 50.0  # of a mask: its exponential is nothing, even in float32
SURE_FILL = 1e3  # below this, it may be a bias that matters, unless it takes one value
FILL_OVER_SCORES = 5.0  # a fill is at least this many times the largest score
CALLS_AFTER_MASK = 12  # between a mask and its softmax, at most
FAST_EXPONENTIAL = 6e-7  # the error of MindSpore's CPU kernels that hold one, measured against float64
SATURATED_TANH = 5.0  # MindSpore's CPU kernel returns 1 from there on
WORST_TANH = 1e-4  # its error there; before that, the error grows tenfold with each unit
ZEROED_ROW_ROUNDINGS = 100  # what the other rows may differ by, where that kernel's softmax has zeroed some

# Two runs of one layout: calls.
MARGIN = 2.2  # an origin's error is at least this many times what is explained
LATER_MARGIN = 8.0  # on top, once a fault is about: its error is not noise, and travels differently
MARGIN_OF_A_FACTOR = 1.5  # in healthy pairs, no factor has been over 1.1 times what is explained
FP8_FACTOR = 0.02  # the most that rounding to FP8 changes a tensor by as a whole; a wrong scale does more
POWER_OF_A_CALL = 3.0  # the most by which one call multiplies a small factor
SLACK_OF_A_MATCH = 2.0  # an error that needs more to be excused forbids `match`
UNITS_OF_NOISE = 30.0  # an inherited error past this many roundings is no longer plain noise
IRREGULAR = 2.5  # the most that such an error widens a limit
USUAL_SHARE = 0.55  # of what is explained, in a healthy call
UNDONE = 0.15  # the relative error under which a gross difference may count as undone
ONE_DRAW = 2.0  # how far one element's error strays from the likely one
UNWRITTEN_UNITS = 10.0  # a kernel's result that is this many roundings off may hold unwritten memory
UNWRITTEN_DROP = 10.0  # a call has left that memory out if its result is this many times closer
REDRAWN = 0.02  # past this, a random call has drawn other numbers rather than computed badly
FAR_ABOVE_NOISE = 1e4  # times what is explained: such a difference still shows later, unless it is undone
TIES_PER_ERROR = 200  # the share of its choices that a call may flip, over its input's relative error
FREE_TIES = 16  # choices that may flip whatever that error
LINEAR_FIT_SIZE = 32  # with fewer elements, a fit explains anything
PLAIN_TERM = 0.02  # a sum's fitted factor that is this near 1 is 1
REGION_SLACK = 1.2  # the least, for any estimate through code that only one run has
FORMS_APART = 3.0  # how far two estimates of one error can differ
REGION_DRIFT, REGION_DRIFT_UNITS = 5e-5, 15.0  # what no healthy stretch of code adds up to, before the margin
COINCIDENCE = 1e-3  # in a port, calls that only share a name may come this close
GRAPH_ROUNDINGS = 100  # that the calls inside a graph may add up to
GRAPH_AMPLIFICATION = 30  # of a difference in the weights, on its way to a statistic
LARGEST_EPSILON = 1e-3  # a larger constant is something else
SAME_SETTING = 1e-6  # a setting written with seven digits is the same setting
NEAR_SCALE = 0.2  # a larger gap shows in the results, or comes from a factor that was not followed

# Two runs of one layout: gradients, weights and the optimizer.
OTHER_GRADIENT = 0.4  # errors that are each excused must not add up to this in the first step
RECOMPUTED, RECOMPUTED_UNITS = 1e-4, 10  # kernels that add in no fixed order repeat themselves only this well
DIRECTION_SHARE, DIRECTION_UNITS = 1e-4, 2.0  # the part of a norm's gradient along its input that rounding explains
DIRECTION_OVER_OTHER = 8.0  # a wrong one is also this many times the other run's
DIRECTION_ROWS = 4  # fewer give no median
PARTED_WEIGHT, PARTED_NARROW_WEIGHT = 1e-3, 5e-2  # more than unrecorded steps drift, in float32 and in a narrow dtype
SAME_WEIGHTS = 0.02  # well above what a few steps drift apart
FUSED_SLACK = 2.0  # a row has one sum, so few rows are few samples
TIED_VALUES = 1e-5  # a weight that was tied is a copy
CONSTANT_CREST = 1.5  # any two matrices of ones or zeros are equal
SAME_DECAY = 1e-3  # of a moving average: 1 - 0.9999 has only four digits in float32
STATE_GROWTH = 20.0  # an element of the state may differ this many times as much as all that has gone into it
STATE_ERROR = 1e-4  # and always by this much
UPDATE_MARGIN = 4.0  # an element's update may differ this many times as much as its gradient and state
WRONG_UPDATE_SHARE = 0.25  # of the sampled elements; a few may always have a gradient of pure noise
ITERATED_ROUNDINGS = 20  # of an optimizer that works in less than its weights' dtype
UPDATE_PER_DRIFT = 1e-2  # how much of a weight's difference may show in its update
CLEAR_UPDATE, CLEAR_UPDATE_MARGIN = 0.5, 20  # after a fault, only an update that is this wrong is news
UNSEEN_GRADIENT, UNSEEN_GRADIENT_UNITS = 2e-3, 30  # the relative error of a matrix's gradient inside a graph

# A leader and its follower.
FOLLOWED_MARGIN = 1.6  # in a narrow dtype, where healthy followers stay under 1.2; float32's kernels vary more
FOLLOWED_LATER_MARGIN = 2.0  # on top, for a call that a fault reaches; that fault is at most one block away
NEAR_TIE = 8.0  # times the scores' relative error, of the largest score: what two choices may be apart
SAME_VALUES_UNITS = 3.0  # roundings by which a weight or a batch may differ, and be the same
OTHER_DISTRIBUTION = 3.0  # the Kolmogorov-Smirnov statistic, times the root of half the samples: once in 30 million
SPREAD_SIGMAS = 6.0  # standard errors, for the ratio of two standard deviations
SAME_DISTRIBUTION = 0.01  # is added to both, for rounding and for initialisers that cut off a tail
RELATED_SIGMAS = 5.0  # a correlation past this many standard errors is no chance
SAME_DATA = 0.9  # the correlation of values that were only changed
OTHER_DATA_SPREAD, OTHER_DATA_SHIFT = 3.0, 1.0  # real batches are no independent draws, and vary less than this
DATA_SAMPLES = 64  # fewer numbers of a batch tell nothing of its distribution

# Two layouts: finding a rank's part.
SMALLER_MODEL = 0.8  # a rank with less than this share of the other's weights holds a part of the same model
MAX_SEGMENTS = 16  # that a shard may be cut into, along one axis
MAX_WINDOWS = 4096  # places that are tried for one shard
WINDOW_FITS = 1e-2  # the relative error at which a remembered place needs no new search
WINDOW_STANDS_OUT = 5.0  # a place fits clearly if the next is this many times further off
EXACT_READING = 1e-6  # the relative error of a tensor that was only copied or cut
STANDS_OUT = 10.0  # an error that is this many times another is of another kind
MODULES_TO_ANCHOR = 12  # that are tried, to find the micro-step that has a pass's samples
TENSORS_TO_ANCHOR = 4  # if this many computed tensors fit several micro-steps, those are alike
READ_AHEAD = 96  # arguments and results; a transformer's first layer has fewer

# Two layouts: judging.
LAYOUT_MARGIN = 3.0  # a wrong boundary's error is at least this many times what is explained
DOUBT_OF_PARTS = 1.5  # the marginals give a distance to within this factor
SUM_BEFORE_RANK = 0.2  # the weight of an error that names no rank, beside one that does
REPLICA_ROUNDINGS = 4  # how far apart replicas may be
RUN_WIDE_ROUNDINGS = 3  # at each boundary, where the runs work in different dtypes
PARTED_UNITS = 20  # a weight that is first seen this many roundings off has parted earlier
DRIFT_BEHIND_NORMS = 0.05  # the share of its allowed drift that a weight has, if only its norm was compared
RUNAWAY = 1e3  # a bound this many times its tensor, or an error this many times the rounding, says nothing
RUNAWAY_OVER_USUAL = 30  # what is explained then, over the usual error
UPHOLDS_OVER_USUAL = 2  # a boundary with more error, over the usual, clears no suspect
UNMEASURED_GRADIENT = 0.08  # the most that is explained in a gradient whose way could not be compared
BEHIND_KINKS = 4  # a gradient may be this many times further off where elements can cross a kink
OVER_USUAL = 10  # what the gradients may be off by, over the usual error
LEAST_FACTOR = 1e-5  # gradients that are scaled by less are equal
SMALL_GRADIENT = 30  # one that is this many times below the largest may be all noise
EXPECTED_TIES = 0.02  # a call that is expected to flip this many choices may have met a near tie
SAME_LOSS = 0.1  # otherwise each rank has counted only a share of the loss
NEARLY_ALL = 0.9  # of the gradients, or of a difference
SUM_MISSING = 30.0  # the ranks' sum is this many times closer than their own values
SAME_FACTOR = 0.05  # how closely values must follow a factor
REPLICAS_APART = 0.1  # the share of an error that lies between replicas, if one of them is wrong

# The ranks of one run.
REPEATED_RESULT = 1e-5  # a kernel that adds in no fixed order repeats itself only this well
LONE_SHARD = 1.2  # times its even share; with replicas, a shard is about twice that share or more
NEIGHBOUR_RANKS = 8  # ranks that repeat each other's calls are those of one tensor-parallel group
MAX_VARIANTS = 16  # of one tensor; more would tell no more
RIGHT_SUM = 1e-2  # the variant that is this close to the sum of the ranks' terms is the right one

# msprobe's dumps.
DUMP_ENOUGH_PAIRED = 0.5  # of the smaller dump; one without dataflow cannot account for the rest
DUMP_MARGIN = {True: 4.0, False: 10.0}  # with whole tensors, and with statistics: one element stands for all
DUMP_MASK, DUMP_FLOAT16_MASK = 1e30, 6.5e4  # a value this large stands for infinity
DUMP_ROUNDINGS = 3.3  # of a mean or a norm that was computed in the tensor's dtype
DUMP_FACTOR_REST = 0.03  # how closely the statistics must follow a factor
LEAST_COUNT, WHOLE_COUNT = 1.5, 1e-2  # a scalar's factor is a count if it is this large, and this near a whole number
UNSEEN_GAIN = 6.0  # of code that the dump leaves out
UNSEEN_FORWARD_GAIN = 10  # on top, for a backward call whose forward call is not in the dump
UNSEEN_OPTIMIZER_GAIN = 100  # on top, for a call of the optimizer
MOST_CANCELLED = 100  # how many times smaller than its terms a gradient may be
UNSEEN_DRIFT = 3e-6  # of the weights in one step, which their statistics do not show
DUMP_DRIFT = 5e-3  # of a float32 matrix in one step: Adam makes whole updates of noise, but in few elements
DUMP_ESCAPE_GAIN = 30  # the error of a number that Python took from a tensor, over that of recent results
RECENT_RESULTS = 48  # whose errors a tensor of unknown origin may have
LAST_RESULTS = 20  # forward calls that stand for the model's output
REWRITE_NEARBY = 6  # an unpaired call this close shows that the code differs
REWRITE_CALLS, QUIET_CALLS = 200, 10  # within so many calls, so many in a row must agree again
LEAST_QUIET_GAIN, MOST_QUIET_GAIN = 3, 50  # they agree within `COARSE`, held between these multiples of recent errors
QUIET_DROP = 5  # and this many times better than the suspect
SMALLEST_UNPROVEN_SCALE = 2**7  # a smaller factor on float16 gradients is a fault, not a loss scale
POWER_OF_TWO = 0.02  # how near a whole number a loss scale's logarithm is

# Resumed jobs.
SAME_POINT_OF_TRAINING = 1e-5  # two devices' sketches of the same weights are this close
TRIED_OFFSETS = 64  # weights that do not move are the same at many steps
OTHER_READING = 0.02  # of a buffer or a moment; rounding to bfloat16 changes it by less
OTHER_BATCH = 0.01  # the median gradient's gap on another batch; other kernels give less, even in bfloat16

# Curves. A gap is the logarithm of the ratio between the runs.
LEAST_GAP = {"lr": 1e-3, "loss": 0.01, "weight.norm": 0.02, "activation.rms": 0.02, "update.ratio": 0.2}  # that counts
LEAST_GRADIENT_GAP = 0.05  # the same for every other metric
FINAL_LOSS_GAP = 0.05  # a loss that ends this far on one side has diverged, however slowly
SUDDEN = 8  # a jump is this many times the gaps before it
OVER_NOISE = 3  # a shift that counts is this many times the usual gap
FINAL_OVER_NOISE = 5  # the same for the final loss, over its standard error
NOISE_STEPS, LASTING_STEPS = 20, 8  # the steps before a jump that give its noise, and those after it that must agree
NOISE_SAMPLES, LASTING_SAMPLES = 5, 3  # the same for a metric that is sampled
SETTLING_POINTS = 10  # runs that start differently have shown too little of their noise before this
SMOOTHED_STEPS = 20  # over which the loss is smoothed, to find a slow divergence
LEAST_NOISE = 1e-5  # the gradients' gaps in float32
SAME_POINT = 1e-4  # a gap that is only rounding
OTHER_START = 0.2  # the share of the weights that differ, in runs that start differently
LEARNT_AWAY = 0.02  # of the first loss; a ratio of smaller losses says nothing
NEGLIGIBLE = 1e-3  # the same for a layer, of the median layer
NOISE_GRADIENT = 5e-3  # of the usual gradient. A key bias's is all rounding, and Adam turns that into full-size updates
CANCELLED_LOSS = 1e-3  # a loss with terms of both signs, as in a policy gradient, is rounding noise below this
SCALED_LOSS = 0.3  # first losses with a larger gap are on different scales
LEADING_SHARE = 0.3  # of a metric's largest shift: later layers enlarge a fault
WEIGHT_SHARE = 0.7  # of the activations' shift; a weight that has shifted more is the cause
ACTIVATION_SHARE = 0.15  # of the gradients' shift; an activation that has shifted more is the cause

# Curves that other programs have logged. No layer confirms a gap there, so a smaller one forbids `match` as a doubt.
LEAST_POINTS = 5  # shared by the two losses
LASTING_LOSS_GAP = 0.02  # on one side; healthy runs stay under LEAST_GAP, and between the two is a doubt
LASTING_NORM_GAP = 0.3  # the same for the gradient norm, which rounding moves far more
LOGGED_RATE_GAP = 0.01  # of the learning rate, beyond one step of its schedule
LEAST_STEP = 0.0015  # of the loss, for a gap that opens at once and never closes
STEP_POINTS = 8  # before and after such a step
STEP_ONE_SIDED = 0.9  # the mean of the gaps after it, over their mean size
LONE_POINT = 2  # times SUDDEN, for a jump that one point shows
STRAY_POINT = 50  # times the gaps before it. A smaller one, after which the runs agree again, is only a doubt
LASTING_JUMP = 4  # a gap that stays on one side is this many times those before it
DOUBTED = 0.6  # of the factor that makes a jump a fault
BEYOND_CHANCE = 1.5, 2.5  # standard errors above the largest that so many windows give by chance: a doubt, a fault
FITTED_POINTS = 40  # the first ones, which tell how the logs line up
BETTER_FIT = 3  # another way to line them up must bring them this many times closer
FOLLOWS_BATCHES = 0.2  # of the losses' own change from point to point: closer ones had the same batches
RECORDED_STEPS = 10  # the most that the next command records

# Generation against training. A margin is over the largest error so far, or over the rounding if that is larger.
TOKEN_MARGIN = 9  # for one token, whose error is estimated from 8 numbers, and whose softmax may be sharp
TOKENS_MARGIN = 4.5  # for the median of many tokens
TOKEN_SUSPECT = 0.7  # of either margin: too much for a match
MANY_TOKENS, SEVERAL_TOKENS = 8, 3
LONE_TOKEN = 2  # times the margin, where fewer than several are beyond it
OWN_CODE = 1.4  # times either margin, for what a module computes between its children, such as attention
MASSIVE = 8  # a token's norm, over the usual one
TOKEN_ROUNDINGS = 2  # a module rounds several times
LEAST_TOKEN_ERROR = 4e-6  # float32 kernels for one token and for many add up in different orders
FROM_EARLIER_TOKENS = 0.5  # of their largest error, what attention may pass on
TOKEN_DRIFT = 40  # times the rounding: a median error above this was not rounding, however slowly it grew
BLIND = 0.7  # a comparison that allows this error in the median token shows nothing
NEAR_TIE = 12  # times the error so far: a router's lead that rounding may undo
SAME_VALUES = 0.3  # modules with different names are the same if a tenth of the tokens are this close
LOST_ON_THE_WAY = 25  # an error that shrinks so much in an enclosing module was another form of the same values
USUAL_DTYPE = 0.25  # the share of the modules
QUANTISED = 0.93  # a weight with fewer distinct values than this share of the trainer's
SAMPLER_GAP = 0.02  # the mean gap in log-probability from which a sampler's filters count
OTHER_TEMPERATURE = 0.02
LOGPROB_MARGIN = 6  # the mean gap, over the error of the head's input times the logits' spread
COMPARED_TOKENS = 0.5  # the share of the drawn tokens that a match needs
COMPARED_MODULES = 0.25  # and that of the modules with weights
