/* ---- Python's arithmetic ----------------------------------------------------------------------
 * A costly function is skipped where its guard, `when`, is false. */

<% f = "f" if real == "float" else "" %>\
typedef real number;
typedef bool truth;

DEVICE number py_number(real x) { return x; }
DEVICE truth py_truth(int holds) { return holds; }
DEVICE truth py_not(truth a) { return !a; }
DEVICE number py_select(truth which, number a, number b) { return which ? a : b; }

/* Python rounds a product before it adds to it, and this is never fused with a sum. */
DEVICE number py_multiply(number a, number b) { return __${f or "d"}mul_rn(a, b); }

DEVICE number py_copysign(number x, number sign) { return copysign${f}(x, sign); }
% for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint"):
DEVICE number py_${name}(number x) { return ${name}${f}(x); }
% endfor

#define MATHS ${"DEVICE" if inline_maths else "static __device__ __attribute__((noinline))"}
% for name, count in guarded.items():
<% given = "xy"[:count] %>\
MATHS number py_${name}(${"".join(f"number {v}, " for v in given)}truth when) \
{ return when ? ${"tgamma" if name == "gamma" else name}${f}(${", ".join(given)}) : 0; }
% endfor
