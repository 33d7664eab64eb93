"""Hidden Markov models: Viterbi decoding with minimum durations."""
