'use strict';

const { spawn, spawnSync } = require('node:child_process');
const { EventEmitter } = require('node:events');
const path = require('node:path');
const readline = require('node:readline');

const INTEROP = path.join(__dirname, '..');
/** The Go module of each program. Its source is in `go/` there. */
const MODULES = { interop: INTEROP, linkerd: path.join(INTEROP, 'linkerd') };

const built = new Set();

/** Gives the program's path. Go itself skips the work when the binary is up to date. */
function build(program) {
  const binary = path.join(INTEROP, 'bin', program + (process.platform === 'win32' ? '.exe' : ''));
  if (built.has(program)) return binary;
  const { error, status, stderr } = spawnSync('go', ['build', '-o', binary, './go'], {
    cwd: MODULES[program],
    encoding: 'utf8',
  });
  if (error?.code === 'ENOENT') {
    throw new Error('The interop tests need Go 1.26 or later, and `go` is not on the PATH.');
  }
  if (error) throw error;
  if (status !== 0) throw new Error(`Building the Go program "${program}" failed:\n${stderr}`);
  built.add(program);
  return binary;
}

/** One running tool of a Go program. Emits its events by name; see go/stdio.go. */
class GoTool extends EventEmitter {
  #child;
  #ended;
  #lastId = 0;
  #waiting = new Map();

  constructor(tool, flags = [], env = {}, program = 'interop') {
    super();
    this.#child = spawn(build(program), [tool, ...flags], { env: { ...process.env, ...env } });
    let stderr = '';
    this.#child.stderr.on('data', text => (stderr += text));
    // Writing to a tool that has died is reported by `send`, with the tool's own words.
    this.#child.stdin.on('error', () => {});
    this.#ended = new Promise(resolve => {
      this.#child.on('error', error => resolve(error.message));
      this.#child.on('close', (code, signal) => resolve(`${signal ?? `code ${code}`} ${stderr}`));
    });
    readline.createInterface({ input: this.#child.stdout }).on('line', text => {
      const { event, id, ...rest } = JSON.parse(text);
      if (event) this.emit(event, rest);
      else this.#waiting.get(id)(rest);
    });
  }

  async send(command, args) {
    const id = ++this.#lastId;
    const { result, error } = await Promise.race([
      new Promise(resolve => {
        this.#waiting.set(id, resolve);
        this.#child.stdin.write(`${JSON.stringify({ id, command, args })}\n`);
      }),
      this.#ended.then(how => ({ error: `the program ended with ${how}` })),
    ]);
    this.#waiting.delete(id);
    if (error) throw new Error(`Go refused the command "${command}": ${error}`);
    return result;
  }

  async close() {
    this.#child.stdin.end();
    await this.#ended;
  }

  signal(name) {
    this.#child.kill(name);
  }

  /** Ends it as a crash would. */
  async kill() {
    this.signal('SIGKILL');
    await this.#ended;
  }
}

// Run directly, it builds ahead of the tests, so that no test's timeout covers a first build.
if (require.main === module) {
  try {
    Object.keys(MODULES).forEach(build);
  } catch (error) {
    console.error(error.message);
    process.exitCode = 1;
  }
}

module.exports = { GoTool };
