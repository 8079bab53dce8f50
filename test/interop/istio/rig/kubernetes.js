'use strict';

// A small client of the rig's API server, and of the other ports that the hub relays.

const fs = require('node:fs');
const http = require('node:http');
const https = require('node:https');
const path = require('node:path');
const { text } = require('node:stream/consumers');

const API_PORT = 6443;
const NAMESPACE = 'shop';

/** The Unix socket that leads to a port on the hub's loopback. */
const relayOf = (folder, port) => path.join(folder, `${port}.sock`);

/** Resolves with the body of an answer, and rejects with the `status` of one that is not 2xx. */
function request(options, body) {
  return new Promise((resolve, reject) => {
    const call = (options.ca ? https : http).request(options, response => {
      const { statusCode: status } = response;
      text(response).then(answer => {
        if (status < 300) return resolve(answer);
        reject(Object.assign(new Error(`${options.path}: ${status} ${answer}`), { status }));
      }, reject);
    });
    // Node would not frame the body of a DELETE.
    if (body) call.setHeader('content-length', Buffer.byteLength(body));
    call.on('error', reject).end(body);
  });
}

function unlessMissing(error) {
  if (error.status !== 404) throw error;
}

class Kubernetes {
  #groups = new Map();
  #agent = new https.Agent({ keepAlive: true, maxSockets: 8 });

  constructor(folder) {
    this.folder = folder;
  }

  async call(method, path, body, type = 'application/json') {
    const read = file => fs.readFileSync(`${this.folder}/${file}`, 'utf8');
    const options = {
      method,
      path,
      host: '127.0.0.1',
      agent: this.#agent,
      socketPath: relayOf(this.folder, API_PORT),
      ca: read('certs/apiserver.crt'),
      headers: { authorization: `Bearer ${read('admin.token')}`, 'content-type': type },
    };
    const answer = await request(options, typeof body === 'string' ? body : JSON.stringify(body));
    return answer.startsWith('{') ? JSON.parse(answer) : answer;
  }

  /** Gives what is at a path, or undefined. */
  get(path) {
    return this.call('GET', path).catch(unlessMissing);
  }

  async list(path) {
    return (await this.get(path))?.items ?? [];
  }

  /** An object that names no namespace is in `shop`. */
  async pathOf({ apiVersion, kind, metadata: { name, namespace = NAMESPACE } }) {
    const base = `${apiVersion === 'v1' ? '/api' : '/apis'}/${apiVersion}`;
    const find = () =>
      this.#groups.get(base)?.find(each => each.kind === kind && !each.name.includes('/'));
    if (!find()) this.#groups.set(base, (await this.get(base))?.resources);
    const type = find();
    if (!type) throw new Error(`Kubernetes has no ${kind} in ${apiVersion}`);
    return `${base}${type.namespaced ? `/namespaces/${namespace}` : ''}/${type.name}/${name}`;
  }

  async apply(object) {
    const query = 'fieldManager=rig&force=true&fieldValidation=Strict';
    const path = `${await this.pathOf(object)}?${query}`;
    return this.call('PATCH', path, object, 'application/apply-patch+yaml');
  }

  patch(path, fields) {
    return this.call('PATCH', path, fields, 'application/merge-patch+json');
  }

  async delete(object) {
    const path = await this.pathOf(object);
    await this.call('DELETE', path, { gracePeriodSeconds: 0 }).catch(unlessMissing);
    // The rig runs no garbage collector.
    if (object.kind === 'Service') await this.call('DELETE', slicesOf(object.metadata), {});
  }
}

/** The path of a Service's EndpointSlices. */
function slicesOf({ name, namespace = NAMESPACE }) {
  const selector = encodeURIComponent(`kubernetes.io/service-name=${name}`);
  return `/apis/discovery.k8s.io/v1/namespaces/${namespace}/endpointslices?labelSelector=${selector}`;
}

module.exports = { API_PORT, Kubernetes, NAMESPACE, relayOf, request, slicesOf };
