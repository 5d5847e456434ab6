#pragma once

#include "flashjit/dsl.hpp"
#include "flashjit/engine.hpp"
#include "flashjit/error.hpp"
#include "flashjit/log.hpp"
#include "flashjit/plan.hpp"
#include "flashjit/variant.hpp"
#include "flashjit/version.h"
