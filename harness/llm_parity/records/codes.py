"""The code of every finding. docs/findings.md says what each means."""

_CODES = """
adapter-differs adapter-extra-changed adapter-extra-equal adapter-extra-unchecked adapter-feature adapter-folder
adapter-ignored adapter-key-unmatched adapter-leaked adapter-not-lora adapter-pair-incomplete adapter-rank adapter-scale
adapter-shape adapter-tokens-unsaved adapter-vocabulary-larger adapter-zero added-token api-error api-tried
attention-error base-not-found bases-differ block-skipped blocks-unpaired bnb-state bos calibrated chat-template
comes-and-goes config-architecture config-differs config-encoding config-misread constraint-broken constraint-too-narrow
conversion-metadata conversion-tensor conversion-tokenizer crashed data-not-read decoded-text differs-by-design diverged
dtype-ruins-model eager-run embedding-error engine-note eos-mismatch fault-part fault-path file-unreadable files-changed
fuzzed gross-divergence head-error hidden-states-part inconclusive index-mismatch index-missing kernel-saturates
kernel-truncates kernels keys-renamed kl-divergence known-fault-differs known-fault-passes layer-error layout-unknown
load-failed logprob-error logprob-gap logprobs-missing mask-shifted mixer-error mlp-error more-blocks more-weights
needs-compiler needs-fusion norm-error not-bisected not-compared not-finite not-identical not-run nothing-merged
one-mode parameter-ignored partly-audited partly-compared partly-replayed path-taken peft-state pickled-weights
processor-missing projection-error prompt-differs prompt-logprob-error prompts-read quantisation-mismatch
quantisation-state reasoning-in-content reasoning-misread reference-tokenizer required rope-policy rotary-error
rounding-ruins-model router-error sampling-defaults sampling-distribution sampling-parameter server-default
settings-changed shards-not-gathered spare-weight-set special-token-range stale-packed-copy stale-prefix-cache
stale-weights state-lost stop-string stop-string-default stop-token stop-token-extra stopped-early stray-bin
stream-differs sum-error template-ignores tensor-duplicated tensor-missing tensor-not-finite tensor-shape
tensor-unexpected text-only tied-head-differs token-differs token-not-greedy token-outside-nucleus tokenisation
tokenizer-adds-eos tokenizer-misread tokenizer-missing tokenizer-round-trip tokenizer-splits-special tokenizer-too-large
tokenizer-too-small tokenizer-truncates too-many-tokens tool-call-misread tower-not-checked turn-end-not-a-stop
two-weight-sets unlikely-text unsupported untapped-run update-lost weight-altered weight-missing weight-not-loaded
weight-swapped weight-unequal weights-moved weights-not-loaded workload-part worse-than-first
image-mask image-pixels image-placeholders image-positions image-swapped images-compared pooling-error pooling-figures
pooling-misread pooling-padding token-types known-bug rope-spelling files-disagree bias-dropped
"""
EVERY_CODE = frozenset(_CODES.split())
