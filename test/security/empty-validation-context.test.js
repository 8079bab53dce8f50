'use strict';

const t = require('tap');
const { serverListener } = require('xds-mesh/testing');
const { startMesh } = require('../support/mesh');
const { connect, createServer } = require('../support/xds-server');
const { ca, inline } = require('./support');

t.test("a server's empty validation context asks for no client certificate", async t => {
  const mesh = await startMesh(t);
  const port = await createServer(t, mesh, { client: mesh.xds }).bind();
  const { cert, key } = ca.issue({ ip: ['127.0.0.1'] });
  const tls_certificates = [{ certificate_chain: inline(cert), private_key: inline(key) }];
  const push = async (validation_context, require_client_certificate) => {
    const common_tls_context = { tls_certificates, validation_context };
    const tls = { common_tls_context, require_client_certificate };
    return (await mesh.controlPlane.push(serverListener(port.address, { tls }))).errorDetail
      ?.message;
  };
  t.match(await push({}, true), /require_client_certificate needs a validation context/);
  t.match(await push({ match_subject_alt_names: [{ exact: 'web' }] }), /has no trusted_ca/);
  t.equal(await push({}), undefined);
  await port.bound;
  const caller = { ca: ca.cert, ...ca.issue({ uri: ['spiffe://shop/web'] }) };
  t.equal(await connect(t, port.address, caller).call(), 'anonymous');
});
