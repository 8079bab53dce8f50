// Lists of hosts as users write them, such as `orders:8080` and `*.svc.cluster.local`.
import { quote } from './text';

/** A name with `*` at one end at most, or an IPv6 address, and then perhaps a port. */
const PATTERN = /^(\*?[\p{L}\p{N}_.-]*|[\p{L}\p{N}_.-]+\*|\[[\da-f:.]+\])(?::(\d+))?$/u;
/** An IPv4 address inside an IPv6 one, as a URL writes it. */
const MAPPED = /^\[::ffff:([\da-f]+):([\da-f]+)\]$/;

/**
 * Gives one spelling for each host. A URL has already settled letter case, escapes, Unicode and the forms
 * of an IP address, but it keeps a name's final dot and an IPv4-mapped address.
 */
export function nameOf({ hostname }: URL): string {
  const [, high, low] = MAPPED.exec(hostname) ?? [];
  if (high && low) return new URL(`http://0x${high}${low.padStart(4, '0')}`).hostname;
  return hostname.replace(/(?<=[^.])\.+$/, '');
}

/**
 * Gives a test for a host as a URL writes it, with any port but 80. It throws a TypeError for a bad
 * pattern, which says that `origin` has it.
 */
export function hostMatcher(
  patterns: readonly unknown[],
  origin: string,
): (host: string) => boolean {
  const sources = patterns.map(pattern => {
    const [, written = '', port] =
      (typeof pattern === 'string' && PATTERN.exec(pattern.toLowerCase())) || [];
    // A URL reads a name that ends in a number as a whole IP address, which `*.0.1` is not.
    const url = `http://${written}`;
    const name = URL.canParse(url) ? nameOf(new URL(url)) : written;
    if (!name) {
      const examples = '"orders", "orders:8080" or "*.svc.cluster.local"';
      throw new TypeError(`${origin} has ${quote(String(pattern))}, which is not like ${examples}`);
    }
    const host = name.replace(/[.[\]]/g, '\\$&').replace('*', '(?:[^:]+|\\[.+\\])');
    if (port === undefined) return `${host}(?::\\d+)?`;
    return Number(port) === 80 ? host : `${host}:${Number(port)}`;
  });
  const any = new RegExp(`^(?:${sources.join('|')})$`);
  return host => any.test(host);
}
