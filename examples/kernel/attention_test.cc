#include <attncheck/gtest.h>

ATTNCHECK_PROPERTY_TESTS(MyAttention, *attncheck_get_backend(""));
