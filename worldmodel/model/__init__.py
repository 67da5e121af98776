"""The world model: encoder, RSSM, decoder, heads and the ensemble."""
