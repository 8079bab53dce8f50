'use strict';

// Preloaded in a program that dials made-up names, so that it never asks a real DNS server. It knows
// `localhost`, and the names in TEST_HOSTS, which is JSON that gives each an IPv4 address.

const dns = require('node:dns');
const { syncBuiltinESMExports } = require('node:module');
const { isIP } = require('node:net');

const hosts = { localhost: '127.0.0.1', ...JSON.parse(process.env.TEST_HOSTS ?? '{}') };
const notFound = hostname =>
  Object.assign(new Error(`getaddrinfo ENOTFOUND ${hostname}`), { code: 'ENOTFOUND', hostname });

function find(name, options) {
  const address = isIP(name) ? name : hosts[name];
  const found = address && { address, family: isIP(address) };
  return found && options?.all ? [found] : found;
}

dns.lookup = (name, options, callback = options) => {
  const found = find(name, options);
  if (!found) process.nextTick(callback, notFound(name));
  else if (options?.all) process.nextTick(callback, null, found);
  else process.nextTick(callback, null, found.address, found.family);
};
dns.promises.lookup = async (name, options) =>
  find(name, options) ?? Promise.reject(notFound(name));
// grpc-js asks for a service config.
for (const resolver of [dns.promises, dns.promises.Resolver.prototype]) {
  resolver.resolveTxt = name => Promise.reject(notFound(name));
}
syncBuiltinESMExports();
