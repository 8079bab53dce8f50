'use strict';

// A rig's processes are recorded in its folder, so that any program can find and end them.

const { execFile, spawn } = require('node:child_process');
const fs = require('node:fs');
const path = require('node:path');
const { setTimeout: delay } = require('node:timers/promises');
const { promisify } = require('node:util');

/** Resolves with the first truthy value of `check`. A check that throws is tried again. */
async function until(what, check, seconds = 120) {
  const deadline = Date.now() + seconds * 1000;
  for (let pause = 10; ; pause = Math.min(pause * 1.5, 200)) {
    let cause;
    try {
      const value = await check();
      if (value) return value;
    } catch (error) {
      if (error.isFinal) throw error;
      cause = error;
    }
    if (Date.now() > deadline) {
      throw new Error(`Timed out waiting for ${what}${cause ? `: ${cause.message}` : ''}`);
    }
    await delay(pause);
  }
}

/** Runs a command to its end, and gives what it printed. */
async function run([program, ...args], options) {
  const { stdout } = await promisify(execFile)(program, args, { maxBuffer: Infinity, ...options });
  return stdout;
}

function readProc(pid, file) {
  try {
    return fs.readFileSync(`/proc/${pid}/${file}`, 'utf8');
  } catch {
    return '';
  }
}

/** When a living process began, which tells it from a later one with the same id. */
function startTimeOf(pid) {
  const fields = readProc(pid, 'stat').split(') ').at(-1).split(' ');
  return fields[0] === 'Z' ? undefined : fields[19];
}

function childrenOf(pid) {
  const parentOf = each => readProc(each, 'stat').split(') ').at(-1).split(' ')[1];
  const all = fs.readdirSync('/proc').filter(name => /^\d+$/.test(name));
  return all.filter(each => parentOf(each) === String(pid)).map(Number);
}

class Processes {
  constructor(folder) {
    this.folder = folder;
  }

  logFile(name) {
    return path.join(this.folder, 'log', `${name}.log`);
  }

  log(name) {
    return fs.existsSync(this.logFile(name)) ? fs.readFileSync(this.logFile(name), 'utf8') : '';
  }

  names() {
    const pids = path.join(this.folder, 'pids');
    return fs.existsSync(pids) ? fs.readdirSync(pids) : [];
  }

  /** Starts a process in a group of its own. It outlives this one, and appends to its log. */
  start(name, [program, ...args], { env, stdin = 'ignore' } = {}) {
    if (this.pid(name)) throw new Error(`${name} is already running`);
    const log = fs.openSync(this.logFile(name), 'a');
    const child = spawn(program, args, { env, detached: true, stdio: [stdin, log, log] });
    fs.closeSync(log);
    fs.writeFileSync(this.#record(name), `${child.pid} ${startTimeOf(child.pid)}`);
    child.unref();
    return child;
  }

  /** The id of a process, unless it has ended. */
  pid(name) {
    if (!fs.existsSync(this.#record(name))) return undefined;
    const [pid, startTime] = fs.readFileSync(this.#record(name), 'utf8').split(' ');
    return startTime && startTimeOf(pid) === startTime ? Number(pid) : undefined;
  }

  /** As `until`, but it fails at once, with the end of the log, if the process ends. */
  waitFor(name, check) {
    return until(`${name} to start`, () => {
      if (this.pid(name)) return check();
      const error = new Error(`${name} has ended:\n${this.log(name).slice(-2000)}`);
      throw Object.assign(error, { isFinal: true });
    });
  }

  /** Signals a process and its children, and resolves once it has ended. */
  async stop(name, signal = 'SIGKILL') {
    const pid = this.pid(name);
    try {
      if (pid) process.kill(-pid, signal);
    } catch (error) {
      if (error.code !== 'ESRCH') throw error;
    }
    await until(`${name} to end`, () => !this.pid(name));
    fs.rmSync(this.#record(name), { force: true });
  }

  async stopAll(matches = () => true) {
    const names = this.names().filter(matches);
    await Promise.all(names.map(name => this.stop(name)));
  }

  #record(name) {
    return path.join(this.folder, 'pids', name);
  }
}

module.exports = { Processes, childrenOf, readProc, run, until };
