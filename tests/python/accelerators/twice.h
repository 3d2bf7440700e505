#pragma once
#include "twice.h"
float twice(float x) { return 2 * x; }
