// A NestJS module. Node has no decorators, so they are applied by hand.
import { Controller, Get, Module, Req } from '@nestjs/common';
import { GrpcMethod } from '@nestjs/microservices';
import { getJwtClaims } from 'xds-mesh';

class Orders {
  greet(request) {
    return `Hello, ${getJwtClaims(request).sub}`;
  }

  get(_, __, call) {
    return { value: `Hello, ${getJwtClaims(call).sub}` };
  }
}

const { prototype } = Orders;
const methods = Object.getOwnPropertyDescriptors(prototype);
Req()(prototype, 'greet', 0);
Get()(prototype, 'greet', methods.greet);
GrpcMethod('Orders', 'Get')(prototype, 'get', methods.get);
Controller()(Orders);

export class AppModule {}
Module({ controllers: [Orders] })(AppModule);
