"""What the layers and their functional forms share: inputs, features, blur and results."""
