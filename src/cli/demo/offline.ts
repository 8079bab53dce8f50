// Preloaded in the demo's application, before `xds-mesh/auto`. It plays a DNS that knows no name, so
// that no question leaves the machine, and it ends the application however the demo ends.
import dns from 'node:dns';
import { isIP } from 'node:net';

const notFound = (hostname: string): Error =>
  Object.assign(new Error(`getaddrinfo ENOTFOUND ${hostname}`), { code: dns.NOTFOUND, hostname });
const refuse = (name: string): Promise<never> => Promise.reject(notFound(name));

// An address is looked up too, and Node answers for one by itself.
const { lookup } = dns;
const { lookup: promised } = dns.promises;
Object.assign(dns, {
  lookup(name: string, ...rest: unknown[]): void {
    if (isIP(name)) Reflect.apply(lookup, dns, [name, ...rest]);
    else process.nextTick(rest.at(-1) as (error: Error) => void, notFound(name));
  },
});
Object.assign(dns.promises, {
  lookup: (name: string, options: dns.LookupOptions) =>
    isIP(name) ? promised(name, options) : refuse(name),
  // grpc-js asks for a service config as well as for addresses.
  resolveTxt: refuse,
});

// The system closes the other end of this pipe even if the demo is killed.
process.stdin.on('close', () => process.exit()).resume();
