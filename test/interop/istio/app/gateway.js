'use strict';

// An ingress gateway, as docs/gateway.md has it. It prints nothing but the client's own warnings.

const http = require('node:http');
const https = require('node:https');
const { createProxyHandler } = require('xds-mesh/http');
const { IstioClient } = require('xds-mesh/istio');

const client = new IstioClient({ nodeType: 'router' });
const handlerFor = port =>
  createProxyHandler({ client, listener: `0.0.0.0_${port}`, onError() {} });

const plain = handlerFor(8080);
http.createServer(plain).on('upgrade', plain.upgrade).listen(8080);

const secure = handlerFor(8443);
const options = { ...secure.tlsOptions(), requestCert: true, rejectUnauthorized: false };
https.createServer(options, secure).on('upgrade', secure.upgrade).listen(8443);
