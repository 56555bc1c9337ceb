name: iris
path: ${bundled:iris.csv}
target: species
