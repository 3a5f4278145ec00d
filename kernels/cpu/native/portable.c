#define NAME portable
#define LANES 4
#include "instantiate.h"
