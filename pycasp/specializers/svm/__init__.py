"""Support vector machines, which give LIBSVM's answers. Its parts lie in these files:

- `table.py`: `svm_problem`.
- `kernel.py`: `Kernel`.
- `smo.py`: `Solver`, whose steps and `Cache` are in the templates `solver.h` and `cache.h`.
- `training.py`: `svm_train` and `sigmoid_train`.
- `machine.py`: `svm_model`, `svm_predict` and `svm_predict_probability`.
- `model.py`: `svm_save_model`, with the public class.
"""
