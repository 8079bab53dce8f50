import { errors } from 'undici';
import { quote } from '../../util/text';

/** A name with `*` at one end at most, or an IPv6 address, and then perhaps a port. */
const PATTERN = /^(\*?[\w.-]*|[\w.-]+\*|\[[\da-f:.]+\])(?::(\d+))?$/;

type Test = (host: string) => boolean;

/** Decides which origins are in the mesh. */
export class MeshHosts {
  private readonly includes: Test | undefined;
  private lastOrigin: string | undefined;
  private lastHost: string | undefined;

  constructor(hosts: readonly string[] | Test | undefined) {
    this.includes = hosts === undefined || typeof hosts === 'function' ? hosts : compile(hosts);
  }

  /** Its host, with any port but 80, or undefined if it is not in the mesh. */
  hostOf(origin: string | URL | undefined): string | undefined {
    if (!origin) throw new errors.InvalidArgumentError('origin must be a non-empty string or URL');
    const text = String(origin);
    if (text !== this.lastOrigin) {
      const { protocol, host } = new URL(text);
      this.lastOrigin = text;
      this.lastHost = protocol === 'http:' ? host : undefined;
    }
    const { lastHost: host, includes } = this;
    return host !== undefined && (!includes || includes(host)) ? host : undefined;
  }
}

function compile(patterns: readonly string[]): Test {
  if (!Array.isArray(patterns)) throw new TypeError('`hosts` must be an array or a function');
  const sources = patterns.map((pattern: unknown) => {
    const [, name, port] =
      (typeof pattern === 'string' && PATTERN.exec(pattern.toLowerCase())) || [];
    if (!name) {
      const examples = '"orders", "orders:8080" or "*.svc.cluster.local"';
      throw new TypeError(`\`hosts\` has ${quote(String(pattern))}, which is not like ${examples}`);
    }
    const host = name.replace(/[.[\]]/g, '\\$&').replace('*', '(?:[^:]+|\\[.+\\])');
    if (port === undefined) return `${host}(?::\\d+)?`;
    return Number(port) === 80 ? host : `${host}:${Number(port)}`;
  });
  const any = new RegExp(`^(?:${sources.join('|')})$`);
  return host => any.test(host);
}
