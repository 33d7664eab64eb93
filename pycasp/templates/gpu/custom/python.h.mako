/* ---- Python's arithmetic ----------------------------------------------------------------------
 * A costly function is skipped where its guard, `when`, is false. */

typedef real number;
typedef bool truth;

DEVICE number py_number(real x) { return x; }
DEVICE truth py_truth(int holds) { return holds; }
DEVICE truth py_not(truth a) { return !a; }
DEVICE number py_select(truth which, number a, number b) { return which ? a : b; }

/* Python rounds a product before it adds to it. */
DEVICE number py_multiply(number a, number b) { return unfused_product(a, b); }

DEVICE number py_copysign(number x, number y) { return copysign(x, y); }
% for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint"):
DEVICE number py_${name}(number x) { return ${name}(x); }
% endfor

#define MATHS ${"DEVICE" if inline_maths else "OUT_OF_LINE"}

/* A leg too short to count is left out, or CUDA would round the greatest numbers up to infinity. */
DEVICE number hypotenuse(number x, number y)
{
    const number a = fabs(x), b = fabs(y), share = ${"0x1p-13f" if real == "float" else "0x1p-27"};
    return b <= a * share ? a : a <= b * share ? b : hypot(a, b);
}

<% spelt = {"gamma": "tgamma", "hypot": "hypotenuse"} %>\
% for name, count in guarded.items():
<% given = "xy"[:count] %>\
MATHS number py_${name}(${"".join(f"number {v}, " for v in given)}truth when) \
{ return when ? ${spelt.get(name, name)}(${", ".join(given)}) : 0; }
% endfor
