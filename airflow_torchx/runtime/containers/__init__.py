"""Running a replica in a container, with Docker, Podman, Apptainer or Pyxis."""
