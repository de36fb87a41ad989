"""The daemon as a Ray Serve application. `manymodal.cluster.application:build` is the import path for Ray's configs."""
