// Starts app.js under listener.yaml, and calls it as several callers. Run it with
// `node examples/express/main.js`.
const { spawn } = require('node:child_process');
const { once } = require('node:events');
const fs = require('node:fs');
const net = require('node:net');
const os = require('node:os');
const path = require('node:path');
const { SignJWT, exportJWK, generateKeyPair } = require('jose');
const { Agent, fetch } = require('undici');
// A stand-in for your mesh's agent, which would keep each workload's files up to date.
const { createAuthority } = require('../../test/support/certificates');

const authority = createAuthority();
const directory = fs.mkdtempSync(path.join(os.tmpdir(), 'express-'));
const write = (name, text) => fs.writeFileSync(path.join(directory, name), text);

async function freePort() {
  const probe = net.createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return port;
}

/** A stand-in for a login service. It publishes its key, and gives a token for the user `ann`. */
async function logIn() {
  const { publicKey, privateKey } = await generateKeyPair('ES256');
  write('jwks.json', JSON.stringify({ keys: [await exportJWK(publicKey)] }));
  return new SignJWT({ iss: 'https://login.shop.example', aud: 'orders', sub: 'ann' })
    .setProtectedHeader({ alg: 'ES256' })
    .setExpirationTime('5m')
    .sign(privateKey);
}

async function call(url, workload, options) {
  const identity = workload && authority.issue({ uri: [`spiffe://shop/${workload}`] });
  const dispatcher = new Agent({ connect: { ca: authority.cert, ...identity } });
  try {
    const response = await fetch(url, { ...options, dispatcher });
    return `${response.status} ${await response.text()}`;
  } catch {
    return 'refused';
  } finally {
    await dispatcher.close();
  }
}

async function main() {
  const port = await freePort();
  const { cert, key } = authority.issue({ uri: ['spiffe://shop/orders'], ip: ['127.0.0.1'] });
  write('cert.pem', cert);
  write('key.pem', key);
  write('ca.pem', authority.cert);
  const listener = fs.readFileSync(path.join(__dirname, 'listener.yaml'), 'utf8');
  write('listener.yaml', listener.replace('8080', port));
  const headers = { authorization: `Bearer ${await logIn()}` };

  const GRPC_XDS_BOOTSTRAP = path.join(__dirname, 'bootstrap.yaml');
  const app = spawn(process.execPath, [path.join(__dirname, 'app.js')], {
    cwd: directory,
    env: { GRPC_XDS_BOOTSTRAP, HOST: '127.0.0.1', PORT: port },
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  await once(app.stdout, 'data');

  const url = `https://127.0.0.1:${port}/orders`;
  console.log('web:', await call(url, 'web', { headers }));
  console.log('web, with no token:', await call(url, 'web'));
  console.log('web, deleting:', await call(url, 'web', { headers, method: 'DELETE' }));
  console.log('ads:', await call(url, 'ads', { headers }));
  console.log('no certificate:', await call(url, undefined, { headers }));
  console.log('plaintext:', await call(url.replace('https', 'http'), undefined, { headers }));

  app.kill('SIGTERM');
  [process.exitCode] = await once(app, 'exit');
}

main().finally(() => fs.rmSync(directory, { recursive: true }));
