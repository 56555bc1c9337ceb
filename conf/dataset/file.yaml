# A user-supplied table. FILE on the command line selects this option and sets dataset.path.
name: file
