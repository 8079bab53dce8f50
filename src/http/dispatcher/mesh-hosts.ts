import { errors } from '../../upstream/http/undici';
import { quote } from '../../util/text';

/** A name with `*` at one end at most, or an IPv6 address, and then perhaps a port. */
const PATTERN = /^(\*?[\p{L}\p{N}_.-]*|[\p{L}\p{N}_.-]+\*|\[[\da-f:.]+\])(?::(\d+))?$/u;
/** An IPv4 address inside an IPv6 one, as a URL writes it. */
const MAPPED = /^\[::ffff:([\da-f]+):([\da-f]+)\]$/;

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
      const url = new URL(text);
      this.lastOrigin = text;
      this.lastHost =
        url.protocol === 'http:' ? nameOf(url) + (url.port && `:${url.port}`) : undefined;
    }
    const { lastHost: host, includes } = this;
    return host !== undefined && (!includes || includes(host)) ? host : undefined;
  }
}

/**
 * One spelling for each host. A URL has already settled letter case, escapes, Unicode and the forms
 * of an IP address, but it keeps a name's final dot and an IPv4-mapped address.
 */
function nameOf({ hostname }: URL): string {
  const [, high, low] = MAPPED.exec(hostname) ?? [];
  if (high && low) return new URL(`http://0x${high}${low.padStart(4, '0')}`).hostname;
  return hostname.replace(/(?<=[^.])\.+$/, '');
}

function compile(patterns: readonly string[]): Test {
  if (!Array.isArray(patterns)) throw new TypeError('`hosts` must be an array or a function');
  const sources = patterns.map((pattern: unknown) => {
    const [, written = '', port] =
      (typeof pattern === 'string' && PATTERN.exec(pattern.toLowerCase())) || [];
    // A URL reads a name that ends in a number as a whole IP address, which `*.0.1` is not.
    const origin = `http://${written}`;
    const name = URL.canParse(origin) ? nameOf(new URL(origin)) : written;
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
