name: exam
path: ${bundled:exam.csv}
target: result
