/* ---- Elements ---------------------------------------------------------------------------------
 * A pack has `n` numbers that count. Strides are in bytes. */

typedef PACK(4) Pack;

#define EACH_OF_PACK UNROLL for (int j = 0; j < 4; j++)

DEVICE Pack splat(float x)
{
    Pack pack;
    EACH_OF_PACK pack.at[j] = x;
    return pack;
}

DEVICE Pack fetch(GLOBAL const char *p, int stride, int n)
{
    Pack pack;
    EACH_OF_PACK pack.at[j] = *(GLOBAL const float *)(p + (j < n ? j : 0) * stride);
    return pack;
}

DEVICE void put(GLOBAL char *p, int stride, Pack pack, int n)
{
    EACH_OF_PACK if (j < n)
        *(GLOBAL float *)(p + j * stride) = pack.at[j];
}

/* The operators have NumPy's names. A truth value is 1 or 0. */
<%
    signs = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "equal": "==", "less": "<"}
    signs |= {"less_equal": "<=", "greater": ">", "greater_equal": ">=", "logical_and": "*"}
%>\
% for name, sign in signs.items():
DEVICE float op_${name}(float a, float b) { return a ${sign} b; }
% endfor
% for name in "exp expm1 log log1p tanh sin cos erf sqrt floor ceil".split():
DEVICE float op_${name}(float x) { return ${name}(x); }
% endfor
DEVICE float op_absolute(float x) { return fabs(x); }
DEVICE float op_negative(float x) { return -x; }
DEVICE float op_power(float a, float b) { return pow(a, b); }
DEVICE float op_maximum(float a, float b) { return b > a ? b : a; }  /* A NaN in `a` is kept. */
DEVICE float op_minimum(float a, float b) { return b < a ? b : a; }
DEVICE float op_logical_not(float a) { return 1 - a; }
DEVICE float op_logical_or(float a, float b) { return op_maximum(a, b); }
DEVICE float op_where(float which, float a, float b) { return which != 0 ? a : b; }
DEVICE float op_sigmoid(float x) { return 1 / (1 + exp(-x)); }
