"""Files and text in, plain Python out: settings, audio, conversations, templates, corpora and weights."""
