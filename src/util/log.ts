import { printable } from './text';

/** Where xds-mesh writes. `console` and most logging libraries fit as they are. */
export interface Logger {
  warn(message: string): void;
  /** Receives the trace that `GRPC_TRACE=xds` turns on. Without it, that goes to stderr. */
  debug?(message: string): void;
}

const stderrLogger: Logger = { warn: message => console.error(message) };

/** The names that turn our trace on. The last two are those of other gRPC xDS clients. */
const TRACERS = ['all', 'xds', 'xds_client', 'xds_resolver'];
const MAX_REMEMBERED_WARNINGS = 1000;

function isTracing(): boolean {
  const names = (process.env.GRPC_NODE_TRACE ?? process.env.GRPC_TRACE ?? '').split(',');
  return (
    TRACERS.some(name => names.includes(name)) && !TRACERS.some(name => names.includes(`-${name}`))
  );
}

/** Writes each warning once, and survives a logger that throws. */
export class Log {
  /** It is unset while tracing is off, so `log.trace?.(text)` builds no text. */
  readonly trace: ((message: string) => void) | undefined;
  private readonly warned = new Set<string>();

  constructor(private readonly logger: Logger = stderrLogger) {
    this.trace = isTracing() ? message => this.write('debug', message) : undefined;
  }

  /** Warns, unless it already has under this `key`. */
  warn(message: string, key = message): void {
    if (this.isNew(key)) this.write('warn', message);
  }

  /** Returns true the first time it sees `key`. */
  isNew(key: string): boolean {
    if (this.warned.has(key)) return false;
    if (this.warned.size >= MAX_REMEMBERED_WARNINGS) this.warned.clear();
    this.warned.add(key);
    return true;
  }

  /** The fault behind `key` is over, so it is worth a warning if it comes back. */
  forget(key: string): void {
    this.warned.delete(key);
  }

  private write(level: keyof Logger, message: string): void {
    const line = `xds-mesh: ${printable(message)}`;
    try {
      const result: unknown = this.logger[level] ? this.logger[level](line) : console.error(line);
      if (result instanceof Promise) result.catch(() => undefined);
    } catch {
      // There is nowhere left to report a logger's failure.
    }
  }
}

/** The method by which an object tells `util.inspect` what to show. */
export const INSPECT = Symbol.for('nodejs.util.inspect.custom');
