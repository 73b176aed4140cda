
// The drills' arithmetic. tests/figures/test_drills.py holds it against mha_lab.costs.

/** A function that picks from a list, the same way for the same seed. */
function picker(seed) {
  let state = seed;
  return (options) => {
    // Count up, and scramble the count so that neighbouring seeds are unrelated.
    let x = (state = (state + 0x9e3779b9) >>> 0);
    for (let round = 0; round < 2; round++) x = Math.imul(x ^ (x >>> 16), 0x45d9f3b);
    return options[((x ^ (x >>> 16)) >>> 0) % options.length];
  };
}

/** The sizes of a plausible model at work. `b` is bytes per number, `N` parameters. */
function drawSizes(pick, gpus) {
  const [L, H, d_h] = [pick([16, 24, 32, 40, 48, 64, 80]), pick([8, 16, 24, 32, 40, 48, 64]), pick([64, 96, 128, 128, 256])];
  const d_model = H * d_h;
  return {
    L, H, d_h, d_model,
    H_kv: pick([1, 2, 4, 8, 8, H]),
    N: 1e9 * Math.ceil((12 * L * d_model ** 2) / 1e9), // 12·d_model² in a classic block
    T: 1024 * pick([2, 4, 8, 16, 32, 64, 128]),
    B: pick([1, 2, 4, 8, 16, 32]),
    b: pick([1, 2, 2, 2, 4]),
    W: pick([1024, 2048, 4096, 8192]),
    latent: pick([256, 512, 1024]),
    rope: pick([32, 64]),
    gpu: pick(gpus),
    memory: 1e9 * pick([20, 36, 60, 72, 120]), // a budget, and no GPU's own size
  };
}

const GIVENS = {
  L: (s) => ["layers", whole(s.L)],
  d_model: (s) => ["model dimension", whole(s.d_model)],
  H: (s) => ["query heads", whole(s.H)],
  H_kv: (s) => ["KV heads", whole(s.H_kv)],
  d_h: (s) => ["head dimension", whole(s.d_h)],
  T: (s) => ["sequence length", whole(s.T)],
  B: (s) => ["batch size", whole(s.B)],
  b: (s) => ["bits per number", whole(8 * s.b)],
  W: (s) => ["window size", whole(s.W)],
  latent: (s) => ["latent dimension", whole(s.latent)],
  rope: (s) => ["RoPE dimension", whole(s.rope)],
  N: (s) => ["parameters", `${s.N / 1e9} billion`],
  bandwidth: (s) => ["memory bandwidth", `${whole(s.gpu.bandwidth / 1e9)} GB/s`],
  memory: (s) => ["memory budget", `${s.memory / 1e9} GB`],
};

const gigabytes = (n) => `${rounded(n / 1e9, 4)} GB`;

/** One line of working, which multiplies the very factors that it shows. */
function product(why, factors, show = whole) {
  const value = factors.reduce((total, factor) => total * factor);
  return { why, value, sum: `${factors.map(whole).join(" × ")} = ${show(value)}` };
}
const perToken = (s) => product("Per token: 2 (K and V) × layers × KV heads × head dimension × bytes per number.", [2, s.L, s.H_kv, s.d_h, s.b], inBytes);
const weightBytes = (s) => ({ why: "The weights: parameters × bytes per number.", value: s.N * s.b, sum: `${s.N / 1e9} billion × ${s.b} = ${gigabytes(s.N * s.b)}` });
const fits = (s, sequences, memory) => s.b <= 2 && weightBytes(s).value + sequences * s.T * perToken(s).value <= memory;

// The last of a problem's steps gives its answer. `suits` turns down silly sizes.
const PROBLEMS = {
  token: {
    question: "How many bytes does one token add to the KV cache?",
    unit: "bytes",
    givens: "L H H_kv d_h b",
    steps: (s) => [perToken(s)],
    moral: "Queries are not cached, so the number of query heads does not enter.",
  },
  cache: {
    question: "How large is the KV cache for the whole batch?",
    unit: "bytes",
    givens: "L H H_kv d_h b T B",
    steps: (s) => [perToken(s), product("That × sequence length × batch size.", [perToken(s).value, s.T, s.B], inBytes)],
    moral: "A batch shares the weights, but each sequence has its own KV cache.",
  },
  window: {
    question: "Every layer uses sliding-window attention. How large is one sequence's KV cache?",
    unit: "bytes",
    givens: "L H H_kv d_h b T W",
    steps: (s) => [perToken(s), product("That × min(sequence length, window size).", [perToken(s).value, Math.min(s.T, s.W)], inBytes)],
    moral: "Once the window is full, the cache stops growing.",
  },
  latent: {
    question: "With multi-head latent attention (MLA), how many bytes does one token add to the KV cache?",
    unit: "bytes",
    givens: "L H d_h latent rope b",
    steps: (s) => [
      { why: "Each layer caches one low-rank latent and one RoPE key.", sum: `${whole(s.latent)} + ${s.rope} = ${whole(s.latent + s.rope)}` },
      product("That × layers × bytes per number.", [s.latent + s.rope, s.L, s.b], inBytes),
    ],
    moral: "There is no factor of 2 and no head count: every head's key and value are up-projections of one latent.",
  },
  weights: {
    question: "How many parameters does one attention layer have, with no biases?",
    unit: "parameters",
    givens: "d_model H H_kv d_h",
    steps(s) {
      const wide = product("W_Q and W_O: 2 × model dimension × query heads × head dimension.", [2, s.d_model, s.H, s.d_h]);
      const narrow = product("W_K and W_V: the same, with KV heads.", [2, s.d_model, s.H_kv, s.d_h]);
      const value = wide.value + narrow.value;
      return [wide, narrow, { why: "Add them.", value, sum: `${whole(value)}, or ${rounded(value / 1e6)} million` }];
    },
    moral: "With as many KV heads as query heads (MHA), this is 4·d_model².",
  },
  flops: {
    question: "How many FLOPs do QKᵀ and PV take over all layers, to prefill one prompt? Count only what a causal mask allows.",
    unit: "FLOPs",
    givens: "L H H_kv d_h T",
    steps(s) {
      const pairs = product("Query-key pairs: T × (T + 1) / 2, or about half of T².", [s.T / 2, s.T + 1], scientific);
      const each = product("Per pair: 2 matmuls × 2 FLOPs per multiply-add × head dimension × query heads × layers.", [2, 2, s.d_h, s.H, s.L]);
      const value = pairs.value * each.value;
      return [pairs, each, { why: "Multiply them.", value, sum: `${scientific(value)} FLOPs, or ${rounded(value / 1e12)} TFLOPs` }];
    },
    moral: "This compute is O(T²), and GQA saves none of it.",
  },
  scores: {
    question: "How many bytes would one layer's scores take, if the whole matrix were materialized?",
    unit: "bytes",
    givens: "H H_kv d_h b T B",
    steps: (s) => [product("Batch size × query heads × T × T × bytes per number.", [s.B, s.H, s.T, s.T, s.b], inBytes)],
    moral: "This is the O(T²) matrix that FlashAttention never writes to HBM. The head dimension does not enter.",
  },
  intensity: {
    question: "What is attention's arithmetic intensity in one decode step: its FLOPs per byte of KV cache read?",
    unit: "FLOPs per byte",
    givens: "H H_kv d_h b T",
    steps(s) {
      const flops = product("FLOPs per cached token: 2 matmuls × 2 per multiply-add × query heads × head dimension.", [2, 2, s.H, s.d_h]);
      const read = product("Its bytes: 2 (K and V) × KV heads × head dimension × bytes per number.", [2, s.H_kv, s.d_h, s.b]);
      const value = flops.value / read.value;
      return [flops, read, { why: "Divide.", value, sum: `${whole(flops.value)} / ${whole(read.value)} = ${rounded(value)}` }];
    },
    moral: "At 16 bits this is the group size, whatever the sequence length or batch size.",
  },
  speed: {
    question: "Decode is memory-bound here, and each step reads every weight. What is the upper bound on the whole batch's throughput?",
    unit: "tokens per second",
    givens: "N L H_kv d_h b T B bandwidth",
    suits: (s) => fits(s, s.B, s.gpu.memory),
    steps(s) {
      const caches = product("The KV cache: that × sequence length × batch size.", [perToken(s).value, s.T, s.B], gigabytes);
      const read = weightBytes(s).value + caches.value;
      const value = (s.B * s.gpu.bandwidth) / read;
      const sum = `${s.B} × ${whole(s.gpu.bandwidth / 1e9)} GB/s / ${gigabytes(read)} = ${rounded(value)}`;
      return [perToken(s), caches, weightBytes(s), { why: "Batch size × memory bandwidth / (weights + KV cache).", value, sum }];
    },
    moral: "This is the roofline bound. A real server's throughput is lower.",
  },
  batch: {
    question: "What is the largest batch whose KV cache fits in the memory budget, along with the weights?",
    unit: "sequences",
    givens: "N L H_kv d_h b T memory",
    suits: (s) => fits(s, 2, s.memory),
    steps(s) {
      const each = product("One sequence: that × sequence length.", [perToken(s).value, s.T], gigabytes);
      const free = s.memory - weightBytes(s).value;
      const value = Math.floor(free / each.value);
      const sum = `${gigabytes(free)} / ${gigabytes(each.value)} → ${whole(value)}`;
      return [perToken(s), each, weightBytes(s), { why: "(Budget − weights) / one sequence, rounded down.", value, sum }];
    },
    moral: "A real budget is less than the GPU's HBM, since activations need room too.",
  },
};

function makeProblem(kind, seed, gpus) {
  // Mixed problems take the kinds in turn, with a stride that separates the similar ones.
  const kinds = Object.keys(PROBLEMS);
  const { suits = () => true, ...problem } = PROBLEMS[kind === "mixed" ? kinds[(3 * seed) % kinds.length] : kind];
  const pick = picker(seed);
  let sizes;
  do sizes = drawSizes(pick, gpus);
  while (!suits(sizes));
  const steps = problem.steps(sizes);
  const givens = problem.givens.split(" ").map((name) => [name, ...GIVENS[name](sizes)]);
  return { ...problem, givens, steps, value: steps.at(-1).value };
}
