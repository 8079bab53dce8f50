'use strict';

// Runs the test files that it is given in this one process, a test at a time.
for (const file of process.argv.splice(2)) require(file);
