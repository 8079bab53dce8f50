'use strict';

const fs = require('node:fs');
const os = require('node:os');
const path = require('node:path');

/**
 * A directory that goes when the test ends. The result maps a name to its path, and writes the
 * file if given its content. Tap's own directories have paths too long for a Unix socket.
 */
function scratch(t) {
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'xds-'));
  t.teardown(() => fs.rmSync(directory, { recursive: true, force: true }));
  return (name, content) => {
    const file = path.join(directory, name);
    if (content !== undefined) fs.writeFileSync(file, content);
    return file;
  };
}

/** Sets environment variables, or unsets those given as undefined, until the test ends. */
function setEnv(t, variables) {
  const assign = (name, value) => {
    if (value === undefined) delete process.env[name];
    else process.env[name] = value;
  };
  for (const [name, value] of Object.entries(variables)) {
    const before = process.env[name];
    t.teardown(() => assign(name, before));
    assign(name, value);
  }
}

module.exports = { scratch, setEnv };
