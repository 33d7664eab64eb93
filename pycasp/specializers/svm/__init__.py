"""Support vector machines, which give LIBSVM's answers.

| In LIBSVM                         | Here                                                     |
| --------------------------------- | -------------------------------------------------------- |
| `svm_problem`                     | `table.py`                                               |
| `Kernel`                          | `kernel.py`                                              |
| `Solver`, `Cache`                 | `smo.py`, and the templates `solver.h` and `cache.h`     |
| `svm_train`, `sigmoid_train`      | `training.py`                                            |
| `svm_model`, `svm_predict`        | `machine.py`                                             |
| `svm_save_model`                  | `model.py`, with the public class                        |
"""
