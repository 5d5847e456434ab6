// The twin's wgmma takes any shape, so there is nothing to specialise.
#pragma once
