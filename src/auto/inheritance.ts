// A pod's redirection covers all that runs in it, so child processes and worker threads load us too.
import { syncBuiltinESMExports } from 'node:module';
import { join } from 'node:path';
import threads, { type WorkerOptions } from 'node:worker_threads';
import { Log } from '../util/log';

/** The variables that name the mesh, and our own. */
const SETTING = /^(GRPC_XDS_BOOTSTRAP|LINKERD2_PROXY_|XDS_MESH_)/;

export function passOn(): void {
  // A bundle has no file of ours, and loading the bundle itself would run the application again.
  if (typeof __filename !== 'string' || !/[\\/]auto[\\/]inheritance\.js$/.test(__filename)) {
    const problem = 'a worker thread is outside the mesh unless it imports xds-mesh/auto itself';
    process.once('worker', () => new Log().warn(`Since xds-mesh/auto is bundled, ${problem}`));
    return;
  }
  const entry = join(__dirname, 'index.js');
  process.env.NODE_OPTIONS = requiring(entry, process.env.NODE_OPTIONS);
  preloadInThreads(entry);
}

function requiring(entry: string, nodeOptions = ''): string {
  const flag = `--require ${JSON.stringify(entry)}`;
  return nodeOptions.includes(flag) ? nodeOptions : `${nodeOptions} ${flag}`.trim();
}

/**
 * Each thread has its own `node:net`. It skips `--import` if it is given source text, and all of its
 * parent's flags if it is given its own, but it always obeys the NODE_OPTIONS of an `env` it is given.
 */
function preloadInThreads(entry: string): void {
  const settings = Object.entries(process.env).filter(([name]) => SETTING.test(name));

  function preloading(options: WorkerOptions, inherited: string[]): WorkerOptions {
    const given = options.env ?? process.env;
    if (given === threads.SHARE_ENV) {
      return { ...options, execArgv: ['--require', entry, ...(options.execArgv ?? inherited)] };
    }
    // Node has its own error for any other type.
    if (typeof given !== 'object') return options;
    const env = { ...Object.fromEntries(settings), ...given };
    return { ...options, env: { ...env, NODE_OPTIONS: requiring(entry, env.NODE_OPTIONS) } };
  }

  threads.Worker = class Worker extends threads.Worker {
    constructor(file: string | URL, options: WorkerOptions = {}) {
      try {
        super(file, preloading(options, process.execArgv));
      } catch (error) {
        const { code, message } = error as NodeJS.ErrnoException;
        if (code !== 'ERR_WORKER_INVALID_EXEC_ARGV') throw error;
        // Only this error tells which flags are for the whole process, and so cannot be given.
        const forThreads = process.execArgv.filter(flag => !message.includes(flag));
        super(file, preloading(options, forThreads));
      }
    }
  };
  syncBuiltinESMExports();
}
