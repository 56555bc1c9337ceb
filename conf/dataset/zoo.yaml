name: zoo
path: ${bundled:zoo.csv}
target: type
