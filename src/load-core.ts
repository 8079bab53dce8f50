// Loads the build's core.js, from the bytecode beside it if that was made for this source and this
// Node. Parsing and compiling the core would otherwise be half of what we add to a process's start.
import { loadPrecompiled } from './util/precompiled';

export = loadPrecompiled(module, 'core') ?? (require('./core.js') as unknown);
