"""The five stages: settings and input artifacts in, one artifact out."""
